"""Ctrl-C and SIGTERM, which must end a run without losing its rows or leaving a process behind."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from ..harness.processes import kill_descendants


class Interrupts:
    """A signal raises KeyboardInterrupt until `defer` is called. From then on it is only noted in `received`."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._deferred = False

    def defer(self) -> None:
        self._deferred = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number
        if not self._deferred:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        """Handle the signals within the block. If one came, kill this process's descendants afterwards."""
        self.received, self._deferred = None, False
        before = {}
        if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is not signal.SIG_IGN:  # nohup and background jobs ignore some on purpose.
                    before[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            if self.received:
                kill_descendants(os.getpid())


INTERRUPTS = Interrupts()
