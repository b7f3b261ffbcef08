"""A piece of work for a worker. Each command has its own kind."""

from collections.abc import Hashable, Iterator
from typing import Any, Protocol

from ..row import Row

Mesh = tuple[int, ...]


class Task(Protocol):
    """A task must be hashable. It is pickled on its way to the worker."""

    @property
    def op(self) -> str: ...

    @property
    def case(self) -> str: ...

    @property
    def gpu_gib(self) -> float:
        """The GPU memory to keep free for it."""

    @property
    def effort(self) -> int:
        """Tasks with more of it start sooner. Those with none are quick, and fill the end of a run."""

    @property
    def family(self) -> Hashable:
        """Tasks of the same family share what they compile, and so are quicker on one worker."""

    @property
    def team(self) -> Mesh:
        """The mesh of the ranks that it starts on the card, if any. Its worker keeps them for the next such task."""

    def load(self) -> Any:
        """Import what the task needs, in the worker. This does not count towards the timeout."""

    def rows(self, loaded: Any) -> Iterator[Row]:
        """Do the work, in the worker."""

    def finish(self, rows: list[Row]) -> list[Row]:
        """Make the report's rows, in the parent. The given ones end in a `process` row if the worker was lost."""

    def label(self) -> str:
        """Its name in the progress display."""
