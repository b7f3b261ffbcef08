"""Ranks on the machines that torchrun spans.

A kernel may kill its process, and torchrun would then end the whole job. So each process that torchrun starts is only
a host: it keeps one rank as its child, and passes messages between that and the judge through torchrun's store.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

import torch.distributed as dist

from .process import Rank

_PIECE = 4 * 2**20  # A value in the store may have 8 MiB.
_POLL_SECONDS = 0.02


def connect(prefix: str = "") -> dist.Store:
    """Open a new client of torchrun's store. Threads cannot share one."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
    return dist.PrefixStore(f"kerntwin {os.environ.get('TORCHELASTIC_RESTART_COUNT')} {prefix}", store)


class _Mailbox:
    """One direction between the judge and one rank of one team."""

    def __init__(self, store: dist.Store, *address: object) -> None:
        self._store, self._address, self._count = store, address, 0

    def _key(self, piece: object) -> str:
        return repr((*self._address, self._count, piece))

    def put(self, data: bytes) -> None:
        starts = range(0, len(data), _PIECE)
        for start in starts:
            self._store.set(self._key(start // _PIECE), data[start : start + _PIECE])  # type: ignore[arg-type]
        self._store.set(self._key("pieces"), str(len(starts)))
        self._count += 1

    def take(self) -> bytes | None:
        if not self._store.check([self._key("pieces")]):
            return None
        keys = [self._key(i) for i in range(int(self._store.get(self._key("pieces"))))]
        data = b"".join(map(self._store.get, keys))
        for key in keys:
            self._store.delete_key(key)
        self._count += 1
        return data


class HostedRank:
    """A `RankHandle` whose process is a host's child. The first message starts it, and `next_team` ends it."""

    def __init__(self, store: dist.Store, team: int, rank: int) -> None:
        self._store = store
        self._orders, self._replies = _Mailbox(store, team, rank, "orders"), _Mailbox(store, team, rank, "replies")

    def send(self, data: bytes) -> None:
        self._orders.put(data)

    def receive(self) -> bytes | None:
        return self._replies.take()

    def close(self) -> None:
        next_team(self._store)


def next_team(store: dist.Store) -> int:
    """End the ranks of the present team. Returns the number of the next."""
    return store.add("team", 1)


def _host(rank: int) -> None:
    """Pass messages between the store and this rank of each team in turn, until the judge is done."""
    store = connect()
    while not store.check(["over"]):
        team, child = store.add("team", 0), None
        orders, replies = _Mailbox(store, team, rank, "orders"), _Mailbox(store, team, rank, "replies")
        with contextlib.ExitStack() as stack:
            while store.add("team", 0) == team and not store.check(["over"]):
                if order := orders.take():
                    child = child or stack.enter_context(contextlib.closing(Rank()))
                    child.send(order)
                elif reply := child and child.receive():
                    replies.put(reply)
                else:
                    time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def hosting() -> Iterator[bool]:
    """Yields whether this process is to run the judge. The others get here once that is done."""
    store, rank, _ = next(dist.rendezvous("env://"))  # Unless torchrun has a store, rank 0 serves one while this lives.
    if rank:
        with contextlib.suppress(dist.DistError):  # The store may go as soon as the judge is done.
            _host(rank)
        yield False
        return
    thread = threading.Thread(target=_host, args=(rank,), daemon=True)
    thread.start()
    try:
        yield True
    finally:
        connect().set("over", "yes")
        thread.join()
        del store
