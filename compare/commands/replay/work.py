"""A replay while it runs: what it is doing, and what it has so far."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...report.progress import Progress
from ...result import Table
from ...row import Row


@dataclass
class Work:
    doing: str = "reading the dump"
    ops: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    verdict: dict[str, Any] = field(default_factory=dict)  # the diagnosis and its sentence

    def now(self, doing: str) -> None:
        self.doing = doing

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """On stderr. One step can take minutes, so a thread does the telling."""
        ended = threading.Event()

        def tell() -> None:
            while not ended.wait(0.5):
                progress.still(self.doing)

        with Progress(None) as progress:
            (thread := threading.Thread(target=tell, daemon=True)).start()
            try:
                yield
            finally:
                ended.set()
                thread.join()
