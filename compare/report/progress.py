"""What a run is doing, on stderr. A terminal gets a bar, and a log gets lines."""

import time
from collections.abc import Sequence

import rich.progress

from . import text
from .terminal import new_console

_QUIET_SECONDS = 10  # A log gets a line at least this often.


class Progress:
    def __init__(self, total: int | None) -> None:
        self._console = new_console(stderr=True)
        columns: list[rich.progress.ProgressColumn] = [rich.progress.BarColumn()]
        if total is not None:
            columns.append(rich.progress.MofNCompleteColumn())
        self._bar = rich.progress.Progress(
            *columns,
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=total)
        self._start = self._last_said = time.monotonic()
        self._done, self._total = 0, total

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.stop()

    def say(self, what: str) -> None:
        self._last_said = time.monotonic()
        self._bar.update(self._task, completed=self._done, description=text.printable(what))
        if not self._console.is_terminal:
            count = "" if self._total is None else f"{self._done}/{self._total}, "
            self._console.print(
                f"[{count}{self._last_said - self._start:.0f} s] {text.printable(what)}", soft_wrap=True
            )

    def still(self, what: str) -> None:
        """As `say`, but a log gets the line only if it has had none for a while."""
        if self._console.is_terminal or time.monotonic() - self._last_said > _QUIET_SECONDS:
            self.say(what)

    def expect(self, more: int) -> None:
        self._total = self._done + more
        self._bar.update(self._task, total=self._total)

    def count(self) -> None:
        self._done += 1

    def advance(self, what: str) -> None:
        self.count()
        self.say(what)

    def waiting_for(self, running: Sequence[str]) -> None:
        if time.monotonic() - self._last_said > _QUIET_SECONDS:
            first, more = running[0] if running else "the workers' imports", len(running) - 1
            self.say(f"running {first} and {more} more" if more > 0 else f"running {first}")
