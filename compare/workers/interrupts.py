"""Ctrl-C and SIGTERM, which must end a run without losing its rows or leaving a process behind."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from ..harness.processes import kill_descendants


class Interrupts:
    """A signal raises KeyboardInterrupt until `defer` is called. From then on it is only noted in `received`."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._deferred = False

    def defer(self) -> None:
        self._deferred = True

    def _handle(self, number: int, frame: Any) -> None:
        self.received = self.received or number
        if not self._deferred:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        self.received, self._deferred = None, False
        wanted = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) * (
            threading.current_thread() is threading.main_thread()
        )
        # nohup and a shell's background jobs ignore some of these on purpose.
        before = {n: signal.signal(n, self._handle) for n in wanted if signal.getsignal(n) is not signal.SIG_IGN}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            if self.received:
                kill_descendants(os.getpid())


INTERRUPTS = Interrupts()
