"""One rank's process, from the outside and from within."""

import contextlib
import io
import queue
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

import torch

from ...errors import describe, is_library
from .. import processes
from ..failure import KernelFailure
from ..fork_server import Child, ForkServer

WHERE = b"?"  # asks a busy rank what it is doing
_PRELOADED = ["torch._dynamo", "torch.distributed.tensor", "triton", "jax", "scipy.special"]
RankState = dict[Any, Any]  # What a rank keeps from order to order: its device, mesh and kernel, and the orders' own


class Done(NamedTuple):
    """The order has returned this value."""

    value: object


class Died(NamedTuple):
    """The rank's process has ended."""

    how: str


class Broke(NamedTuple):
    """The order has raised an exception outside the kernel."""

    what: str


class Busy(NamedTuple):
    """The answer to WHERE."""

    location: str | None  # the kernel's own line
    waiting_in: str | None  # the function of torch.distributed


def encode(message: object) -> bytes:
    file = io.BytesIO()
    torch.save(message, file)
    return file.getvalue()


def decode(data: bytes, device: str | None) -> Any:
    return torch.load(io.BytesIO(data), device, weights_only=False)


def _busy() -> Busy:
    """Look at every thread, since on a GPU the backward runs in one of its own."""
    location = waiting_in = None
    for top in sys._current_frames().values():
        if top.f_globals.get("__name__", "").startswith("torch.distributed"):
            waiting_in = top.f_code.co_name
        own = (x for x, _ in traceback.walk_stack(top) if not is_library(x.f_globals.get("__name__")))
        if frame := next((x for x in own if x.f_code.co_name != "<module>"), None):
            location = location or f"{frame.f_code.co_filename}:{frame.f_lineno}, in {frame.f_code.co_name}"
    return Busy(location, waiting_in)


def _serve(connection: Connection) -> None:
    """Run each order, which is a function of this rank's state. A second thread listens, so that WHERE is answered."""
    orders, sending = queue.SimpleQueue[bytes](), threading.Lock()
    state: RankState = {}

    def reply(message: object) -> None:
        with sending:
            connection.send_bytes(encode(message))

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if (data := connection.recv_bytes()) == WHERE:
                    reply(_busy())
                else:
                    orders.put(data)
        processes.end_own_group()

    threading.Thread(target=listen, daemon=True).start()
    while True:
        data = orders.get()
        try:
            reply(Done(decode(data, state.get("device", "cpu"))(state)))
        except KernelFailure as failure:
            reply(failure)
        except Exception as error:
            reply(Broke(describe(error)))


class RankHandle(Protocol):
    """The judge's end of one rank, wherever that runs."""

    def send(self, data: bytes) -> None: ...

    def receive(self) -> bytes | None:
        """The next message, if one has come. The last message of a rank that has ended is a `Died`."""

    def close(self) -> None:
        """End the rank, and all that it has started."""


class Rank:
    """A `RankHandle` whose process is a child of this one."""

    fork_server: ForkServer | None = None  # A worker brings one that has imported the judge too.

    def __init__(self) -> None:
        Rank.fork_server = Rank.fork_server or ForkServer.importing(_PRELOADED, {})
        self._process = Child(Rank.fork_server, _serve)
        self._connection, self._death_reported = self._process.connection, False

    def send(self, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` finds out how it ended.
            self._connection.send_bytes(data)

    def receive(self) -> bytes | None:
        if self._death_reported:
            return None
        alive = self._process.is_alive()
        with contextlib.suppress(EOFError, OSError):
            if self._connection.poll():
                return self._connection.recv_bytes()
            if alive:
                return None
        self._death_reported = True
        return encode(Died(processes.how_it_ended(self._process.last_code())))

    def close(self) -> None:
        self._process.close()
