"""The ranks of one case: starting them, giving all an order, and telling whose fault it is if one does not answer."""

import contextlib
import copy
import datetime
import functools
import math
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...declare import Op
from ...declare.drawn import Drawn
from ...row import Kind
from ..conditions import observed
from ..device import require_dtype
from ..failure import KernelFailure
from . import gloo, torchrun
from .process import WHERE, Broke, Busy, Died, Done, Rank, decode, encode

_START_SECONDS = 300
_ASK_SECONDS = 1.0  # how long a rank gets to say where it is
Order = Callable[[dict[Any, Any]], Any]


class Launch(NamedTuple):
    """What a command knows about ranks, and a declaration does not."""

    find: Callable[[], Op] | None = None  # gives the op in another process. Without it, the kernel is pickled.
    timeout: float = 900
    hosted: bool = False  # by torchrun


def backend_for(device: str, cards: int, ranks_here: int) -> str:
    """NCCL needs a card for each rank."""
    return "nccl" if device == "cuda" and cards >= ranks_here else "gloo"


def _kernel_of(find: Callable[[], Op], case: str) -> Callable[..., Any]:
    found: Any = (op := find()).case(case)
    return found.sharding.adapt(op.kernel)


def _begin_case(kept: dict[Any, Any], load: Callable[[], Any]) -> None:
    lasting = {name: kept[name] for name in ("device", "mesh")}
    kept.clear()
    kept.update(lasting, kernel=load())


def _join(kept: dict[Any, Any], rank: int, shape: Sequence[int], device: str, store: Any, launch: Launch) -> str:
    ranks = math.prod(shape)
    if not launch.hosted:
        os.environ |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(ranks)}
    torch.set_num_threads(1)
    own = backend_for(device, torch.cuda.device_count(), int(os.environ["LOCAL_WORLD_SIZE"]))
    (store := store()).set(f"backend {rank}", own)
    backend = "nccl" if all(store.get(f"backend {other}") == b"nccl" for other in range(ranks)) else "gloo"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.init()  # Otherwise DeviceMesh would choose a card itself.
    patience = datetime.timedelta(seconds=min(launch.timeout, 1e6) + _START_SECONDS)  # The judge gives up first.
    named = gloo.BACKEND if backend == "gloo" and device == "cuda" else backend
    if named == gloo.BACKEND:
        gloo.mend_gathering(device)
    dist.init_process_group(named, store=store, rank=rank, world_size=ranks, timeout=patience)
    require_dtype(device, torch.float32)
    here = f"cuda:{torch.cuda.current_device()}" if device == "cuda" else device
    kept.update(device=here, mesh=dist.init_device_mesh(device, tuple(shape)))
    return backend


def _failure_in(reply: Any) -> KernelFailure | None:
    inside = getattr(reply.value, "backward_failure", None) if isinstance(reply, Done) else reply
    return inside if isinstance(inside, KernelFailure) else None


def _ranks(numbers: Sequence[int]) -> str:
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


class Team:
    """Its ranks start with the first order, and again after one that left them out of step. Close it."""

    _resting: "Team | None" = None

    def __init__(self, drawn: Drawn, launch: Launch) -> None:
        assert drawn.case.sharding is not None
        self.shape = tuple(drawn.case.sharding.mesh(drawn.case.ranks) or ())
        if math.prod(self.shape) != drawn.case.ranks or not self.shape:
            raise drawn.refuse(f"expected `mesh` to give a shape of {drawn.case.ranks} ranks, got {self.shape}")
        self._load: Any = functools.partial(drawn.case.sharding.adapt, drawn.op.kernel)
        if launch.find:
            self._load = functools.partial(_kernel_of, launch.find, drawn.case.name)
        try:
            pickle.dumps(self._load)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            how = "Define it at the top of a module, or name the op as MODULE:NAME"
            raise drawn.refuse(
                f"the ranks are other processes, and cannot import the kernel ({error}). {how}"
            ) from None
        self._device, self._launch, self.backend = drawn.device, launch, ""
        self._kind = (self.shape, drawn.device)
        self._ranks: list[Any] = []
        self._stack = contextlib.ExitStack()

    def close(self) -> None:
        self._ranks = []
        self._stack.close()

    def rest(self) -> None:
        """After a case that has passed: leave the ranks to a worker's next, if that has the same mesh.

        While a rank starts CUDA, every other process on the card waits.
        """
        if self._ranks and self._launch.find and not self._launch.hosted:
            Team._resting = copy.copy(self)
            self._ranks, self._stack = [], contextlib.ExitStack()

    @staticmethod
    def dismiss_resting() -> None:
        if resting := Team._resting:
            Team._resting = None
            resting.close()

    def start(self) -> None:
        if self._ranks:
            return
        if (resting := Team._resting) and resting._kind == self._kind:
            self._ranks, self._stack, self.backend, Team._resting = (
                resting._ranks,
                resting._stack,
                resting.backend,
                None,
            )
        Team.dismiss_resting()
        try:
            if not self._ranks:
                self._start_ranks()
            self._ask([functools.partial(_begin_case, load=self._load)] * len(self._ranks), _START_SECONDS)
        except KernelFailure as failure:
            raise RuntimeError(f"the ranks did not start: {failure}") from None

    def _start_ranks(self) -> None:
        count, store = math.prod(self.shape), None
        with observed(None):
            if self._launch.hosted:
                team = torchrun.next_team(client := torchrun.connect())
                store = functools.partial(torchrun.connect, f"team {team}")
                members: Any = (torchrun.HostedRank(client, team, rank) for rank in range(count))
            else:
                folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="kerntwin-"))
                store = functools.partial(_file_store, os.path.join(folder, "store"))
                members = (Rank() for _ in range(count))
            self._ranks = [self._stack.enter_context(contextlib.closing(member)) for member in members]
        same: dict[str, Any] = {"shape": self.shape, "device": self._device, "store": store, "launch": self._launch}
        orders = [functools.partial(_join, rank=i, **same) for i in range(count)]
        self.backend = self._ask(orders, _START_SECONDS)[0]

    def ask(self, orders: Sequence[Order]) -> list[Any]:
        """Each rank's answer to its own order."""
        self.start()
        return self._ask(orders, self._launch.timeout)

    def _ask(self, orders: Sequence[Order], timeout: float) -> list[Any]:
        with observed(None):
            for rank, order in zip(self._ranks, orders, strict=True):
                rank.send(encode(order))
            replies, busy = self._await(timeout)
        if all(isinstance(replies.get(i), Done) for i in range(len(orders))):
            return [replies[i].value for i in range(len(orders))]
        self.close()
        raise self._blame(dict(sorted(replies.items())), busy, timeout)

    def _await(self, timeout: float) -> tuple[dict[int, Any], dict[int, Busy | None]]:
        """The replies, and where the other ranks are. Once one has failed, those that wait for it never will reply."""
        replies: dict[int, Any] = {}
        busy: dict[int, Busy | None] = dict.fromkeys(range(len(self._ranks)))
        deadline, asked = time.monotonic() + timeout, -math.inf
        while busy and not any(isinstance(reply, Died | Broke) for reply in replies.values()):
            time.sleep(0.005)
            for i, rank in enumerate(self._ranks):
                if data := rank.receive():
                    if not isinstance(reply := decode(data, self._device), Busy):
                        replies[i], _ = reply, busy.pop(i, None)
                    elif i in busy:
                        busy[i] = reply
            failed, now = any(map(_failure_in, replies.values())), time.monotonic()
            if (failed or now > deadline) and now > asked + _ASK_SECONDS:
                if asked > deadline or (failed and all(x and x.waiting_in for x in busy.values())):
                    break
                for i in busy:
                    self._ranks[i].send(WHERE)
                asked = now
        return replies, busy

    def _blame(self, replies: dict[int, Any], busy: dict[int, Busy | None], timeout: float) -> Exception:
        if dead := [i for i, reply in replies.items() if isinstance(reply, Died)]:
            return KernelFailure(Kind.CRASHED, f"rank {dead[0]} {replies[dead[0]].how}").on_ranks(dead)
        for i, reply in replies.items():
            if isinstance(reply, Broke):
                return RuntimeError(f"on rank {i}: {reply.what}")
        if failures := {i: failure for i, reply in replies.items() if (failure := _failure_in(reply))}:
            return first_of(failures)
        waiting = {i: x for i, x in busy.items() if x and x.waiting_in}
        hung = [i for i in busy if i not in waiting]
        said = [f"{_ranks(hung)} still ran"] if hung else [f"{_ranks(list(replies))} returned"] if replies else []
        said += [f"{_ranks(list(waiting))} waited in {next(iter(waiting.values())).waiting_in}"] if waiting else []
        reason = f"no result within {timeout:g} s: {' while '.join(said)}. It hangs, or needs a longer --timeout"
        failure = KernelFailure(Kind.TIMED_OUT, reason).on_ranks(hung or list(replies) or list(waiting))
        where = busy[(hung or list(waiting))[0]]
        failure.origin["location"] = where and where.location
        return failure


def _file_store(path: str) -> dist.Store:
    return dist.FileStore(path, -1)


def first_of(failures: dict[int, KernelFailure]) -> KernelFailure:
    """Of several ranks' failures, one that speaks for all."""
    rank, first = min(failures.items())
    first.args = (f"on rank {rank}, {first}",)
    return first.on_ranks(sorted(failures))
