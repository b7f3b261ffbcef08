"""A replay while it runs: what it is doing, and what it has so far. After a Ctrl-C, the report is made of this."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...report.progress import Progress
from ...result import Table
from ...row import Row


@dataclass
class ReplayState:
    doing: str = "reading the dump"
    ops: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    diagnosis: str | None = None
    sentence: str = ""

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[None]:
        """Say on stderr what the replay is doing. One step can take minutes, so a thread does that."""
        ended = threading.Event()

        def show() -> None:
            while not ended.wait(0.5):
                progress.still(self.doing)

        with Progress(None) as progress:
            thread = threading.Thread(target=show, daemon=True)
            thread.start()
            try:
                yield
            finally:
                ended.set()
                thread.join()
