"""One rank's process, from the outside and from within."""

import contextlib
import io
import queue
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from ...errors import describe, is_library
from .. import processes
from ..failure import KernelFailure
from ..nursery import Child, Nursery

WHERE = b"?"  # asks a busy rank what it is doing
_PRELOADED = ["torch._dynamo", "torch.distributed.tensor", "triton", "jax", "scipy.special"]


class Done(NamedTuple):
    value: Any


class Died(NamedTuple):
    how: str


class Broke(NamedTuple):
    """An exception outside the kernel."""

    what: str


class Busy(NamedTuple):
    location: str | None  # the kernel's own line
    waiting_in: str | None  # the function of torch.distributed


def encode(message: Any) -> bytes:
    torch.save(message, file := io.BytesIO())
    return file.getvalue()


def decode(data: bytes, device: str | None) -> Any:
    return torch.load(io.BytesIO(data), device, weights_only=False)


def _busy() -> Busy:
    """On a GPU, the backward runs in a thread of its own."""
    location = waiting_in = None
    for top in sys._current_frames().values():
        if top.f_globals.get("__name__", "").startswith("torch.distributed"):
            waiting_in = top.f_code.co_name
        own = (x for x, _ in traceback.walk_stack(top) if not is_library(x.f_globals.get("__name__")))
        if frame := next((x for x in own if x.f_code.co_name != "<module>"), None):
            location = location or f"{frame.f_code.co_filename}:{frame.f_lineno}, in {frame.f_code.co_name}"
    return Busy(location, waiting_in)


def _serve(connection: Connection) -> None:
    """Each order is a function of the dict in which this rank keeps things."""
    orders, sending, kept = queue.SimpleQueue[bytes](), threading.Lock(), dict[Any, Any]()

    def reply(message: Any) -> None:
        with sending:
            connection.send_bytes(encode(message))

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                reply(_busy()) if (data := connection.recv_bytes()) == WHERE else orders.put(data)
        processes.end_own_group()

    threading.Thread(target=listen, daemon=True).start()
    while True:
        data = orders.get()
        try:
            reply(Done(decode(data, kept.get("device", "cpu"))(kept)))
        except KernelFailure as failure:
            reply(failure)
        except Exception as error:
            reply(Broke(describe(error)))


class Rank:
    nursery: Nursery | None = None  # A worker brings one that has imported the judge too.

    def __init__(self) -> None:
        Rank.nursery = Rank.nursery or Nursery.importing(_PRELOADED, {})
        self._process = Child(Rank.nursery, _serve)
        self._connection, self._mourned = self._process.connection, False

    def send(self, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` finds out how it ended.
            self._connection.send_bytes(data)

    def receive(self) -> bytes | None:
        """The next message, if one has come. The last of a rank that has ended is a `Died`."""
        if self._mourned:
            return None
        alive = self._process.is_alive()
        with contextlib.suppress(EOFError, OSError):
            if self._connection.poll():
                return self._connection.recv_bytes()
            if alive:
                return None
        self._mourned = True
        return encode(Died(processes.how_it_ended(self._process.last_code())))

    def close(self) -> None:
        self._process.close()
