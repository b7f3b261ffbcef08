"""The ranks of one case: starting them, giving each an order, and keeping them for the next case."""

import contextlib
import copy
import functools
import math
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...declare import BaseOp, Kernel
from ...declare.drawn import Drawn
from ..conditions import observed
from ..failure import KernelFailure
from . import joining, torchrun
from .process import Rank, RankHandle, RankState, encode
from .replies import Replies

_START_SECONDS = 300
Order = Callable[[RankState], object]


class Launch(NamedTuple):
    """What a command knows about ranks, and a declaration does not."""

    find: Callable[[], BaseOp] | None = None  # gives the op in another process. Without it, the kernel is pickled.
    timeout: float = 900
    hosted: bool = False  # by torchrun


class Team:
    """Its ranks start with the first order, and again after one that left them out of step. Close it."""

    _resting: "Team | None" = None

    def __init__(self, drawn: Drawn, launch: Launch) -> None:
        assert drawn.case.sharding is not None
        self.shape = tuple(drawn.case.sharding.mesh(drawn.case.ranks) or ())
        if math.prod(self.shape) != drawn.case.ranks or not self.shape:
            raise drawn.refuse(f"expected `mesh` to give a shape of {drawn.case.ranks} ranks, got {self.shape}")
        self._load: Callable[[], Kernel] = functools.partial(drawn.case.sharding.adapt, drawn.op.kernel)
        if launch.find:
            self._load = functools.partial(joining.sharded_kernel, launch.find, drawn.case.name)
        try:
            pickle.dumps(self._load)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            how = "Define it at the top of a module, or name the op as MODULE:NAME"
            raise drawn.refuse(
                f"the ranks are other processes, and cannot import the kernel ({error}). {how}"
            ) from None
        self._device, self._launch, self.backend = drawn.device, launch, ""
        self._ranks: list[RankHandle] = []
        self._stack = contextlib.ExitStack()

    def close(self) -> None:
        self._ranks = []
        self._stack.close()

    def rest(self) -> None:
        """After a case that has passed, leave the ranks to the worker's next case, if that has the same mesh.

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
        if (resting := Team._resting) and (resting.shape, resting._device) == (self.shape, self._device):
            self._ranks, self._stack, self.backend = resting._ranks, resting._stack, resting.backend
            Team._resting = None
        Team.dismiss_resting()
        try:
            if not self._ranks:
                self._start_ranks()
            self._ask([functools.partial(joining.begin_case, load=self._load)] * len(self._ranks), _START_SECONDS)
        except KernelFailure as failure:
            raise RuntimeError(f"the ranks did not start: {failure}") from None

    def _start_ranks(self) -> None:
        ranks = range(math.prod(self.shape))
        handles: Iterator[RankHandle]
        with observed(None):
            if self._launch.hosted:
                client = torchrun.connect()
                team = torchrun.next_team(client)
                connect = functools.partial(torchrun.connect, f"team {team}")
                handles = (torchrun.HostedRank(client, team, rank) for rank in ranks)
            else:
                folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="kerntwin-"))
                connect = functools.partial(joining.file_store, os.path.join(folder, "store"))
                handles = (Rank() for _ in ranks)
            self._ranks = [self._stack.enter_context(contextlib.closing(handle)) for handle in handles]
        join = functools.partial(
            joining.join,
            shape=self.shape,
            device=self._device,
            connect=connect,
            hosted=self._launch.hosted,
            patience_seconds=min(self._launch.timeout, 1e6) + _START_SECONDS,  # The judge gives up first.
        )
        self.backend = self._ask([functools.partial(join, rank=rank) for rank in ranks], _START_SECONDS)[0]

    def ask(self, orders: Sequence[Order]) -> list[Any]:
        """Run each rank's own order in its process. Returns what they return, by rank."""
        self.start()
        return self._ask(orders, self._launch.timeout)

    def _ask(self, orders: Sequence[Order], timeout: float) -> list[Any]:
        replies = Replies(self._ranks, self._device, timeout)
        with observed(None):
            for handle, order in zip(self._ranks, orders, strict=True):
                handle.send(encode(order))
            replies.wait()
        if (values := replies.values()) is not None:
            return values
        self.close()
        raise replies.error()
