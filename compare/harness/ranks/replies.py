"""Waiting for the ranks' replies to one order, and telling whose fault it is if some do not come."""

import math
import time
from collections.abc import Mapping, Sequence

from ...row import Kind
from ..failure import KernelFailure
from .process import WHERE, Broke, Busy, Died, Done, RankHandle, decode

Reply = Done | Died | Broke | KernelFailure
_POLL_SECONDS = 0.005
_ASK_SECONDS = 1.0  # how long a rank gets to say where it is
_GRACE_SECONDS = 5.0  # what the other ranks get after one has failed, beyond the time that it took to fail


def _failure_in(reply: Reply) -> KernelFailure | None:
    inside = getattr(reply.value, "backward_failure", None) if isinstance(reply, Done) else reply
    return inside if isinstance(inside, KernelFailure) else None


def _listed(ranks: Sequence[int]) -> str:
    noun = "rank" if len(ranks) == 1 else "ranks"
    return f"{noun} {', '.join(map(str, ranks))}"


def first_of(failures: Mapping[int, KernelFailure]) -> KernelFailure:
    """The failure of the lowest rank, made to speak for all of these."""
    rank = min(failures)
    failures[rank].args = (f"on rank {rank}, {failures[rank]}",)
    return failures[rank].on_ranks(sorted(failures))


class Replies:
    """The replies to an order that each rank has just been sent."""

    def __init__(self, ranks: Sequence[RankHandle], device: str, timeout: float) -> None:
        self._ranks, self._device, self._timeout = ranks, device, timeout
        self._received: dict[int, Reply] = {}
        self._busy: dict[int, Busy | None] = dict.fromkeys(range(len(ranks)))  # the others, and where they last were

    def wait(self) -> None:
        """Return when all have replied, or when it is no use to wait for the rest.

        Once a rank has failed, a peer that waits for it never will reply. That is certain of a peer inside
        torch.distributed. But one may also wait in cuda.synchronize, on a store or in a loop of its own, where it looks
        like one that is still at work. So the peers get as long again as the failure took, and a few seconds more.
        """
        start, asked = time.monotonic(), -math.inf
        deadline, failed = start + self._timeout, False
        while self._busy and not any(isinstance(reply, Died | Broke) for reply in self._received.values()):
            time.sleep(_POLL_SECONDS)
            self._take_messages()
            now = time.monotonic()
            if not failed and any(map(_failure_in, self._received.values())):
                deadline, failed = min(deadline, now + (now - start) + _GRACE_SECONDS), True
            if (failed or now > deadline) and now > asked + _ASK_SECONDS:
                if asked > deadline or (failed and all(x and x.waiting_in for x in self._busy.values())):
                    return
                for rank in self._busy:
                    self._ranks[rank].send(WHERE)
                asked = now

    def _take_messages(self) -> None:
        for rank, handle in enumerate(self._ranks):
            if not (data := handle.receive()):
                continue
            if not isinstance(message := decode(data, self._device), Busy):
                self._received[rank] = message
                self._busy.pop(rank, None)
            elif rank in self._busy:
                self._busy[rank] = message

    def values(self) -> list[object] | None:
        """What each rank's order returned. None unless all of them did return."""
        done = [reply.value for _, reply in sorted(self._received.items()) if isinstance(reply, Done)]
        return done if len(done) == len(self._ranks) else None

    def error(self) -> Exception:
        """The reason why there are no `values`."""
        replies = {rank: self._received[rank] for rank in sorted(self._received)}
        if dead := {rank: reply for rank, reply in replies.items() if isinstance(reply, Died)}:
            return KernelFailure(Kind.CRASHED, f"rank {min(dead)} {dead[min(dead)].how}").on_ranks(list(dead))
        for rank, reply in replies.items():
            if isinstance(reply, Broke):
                return RuntimeError(f"on rank {rank}: {reply.what}")
        if failures := {rank: failure for rank, reply in replies.items() if (failure := _failure_in(reply))}:
            return first_of(failures)
        return self._timed_out(returned=list(replies))

    def _timed_out(self, returned: list[int]) -> KernelFailure:
        waiting = {rank: x.waiting_in for rank, x in self._busy.items() if x and x.waiting_in}
        hung = [rank for rank in self._busy if rank not in waiting]
        clauses = []
        if hung:
            clauses.append(f"{_listed(hung)} still ran")
        elif returned:
            clauses.append(f"{_listed(returned)} returned")
        if waiting:
            clauses.append(f"{_listed(list(waiting))} waited in {waiting[min(waiting)]}")
        what = " while ".join(clauses)
        reason = f"no result within {self._timeout:g} s: {what}. It hangs, or needs a longer --timeout"
        failure = KernelFailure(Kind.TIMED_OUT, reason).on_ranks(hung or returned or list(waiting))
        where = self._busy[(hung or list(waiting))[0]]
        failure.origin["location"] = where.location if where else None
        return failure
