"""What every mutant has, whatever the language of its kernel: a name, and the row that says what became of it."""

import abc
import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...row import Kind, Row
from .excuses import Excuse


def told_apart(names: Sequence[str]) -> list[str]:
    """Number the names that occur more than once, in their order. An edit that adds no such twin renames nothing."""
    counts, seen, distinct = Counter(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        distinct.append(name if counts[name] == 1 else f"{name} ({seen[name]} of {counts[name]})")
    return distinct


@dataclass(frozen=True, kw_only=True)
class Mutant(abc.ABC):
    """One planted fault, as a task for a worker."""

    op: str
    case: str  # its file and line, which is what its row shows in the place of a case
    name: str  # its key in a file of excuses
    rule: str  # the kind of fault
    seed: int
    reached: bool = True  # whether any case runs its line
    excuse: Excuse | None = None
    gpu_gib: float = 0
    effort: int = 0
    family: None = None
    team: tuple[()] = ()

    def load(self) -> None:  # noqa: B027
        """Cases are loaded as they are reached, since most mutants fail the first."""

    @abc.abstractmethod
    def first_bad_row(self) -> Row | None:
        """Run the cases with the fault planted, up to the first row that fails or is trouble. None if it survives."""

    def rows(self, loaded: None) -> Iterator[Row]:
        if row := self.first_bad_row():
            yield row

    def finish(self, rows: list[Row]) -> list[Row]:
        return [self._outcome(rows[0] if rows else None)]

    def _outcome(self, bad: Row | None) -> Row:
        row = Row(self.op, self.case, "mutant", self.name, "fail", f"survived ({self.rule})", kind=Kind.SURVIVED)
        if bad is None and self.excuse:
            return dataclasses.replace(row, status="info", kind=self.excuse.kind, reason=self.excuse.reason)
        if bad is None and not self.reached:
            return dataclasses.replace(row, kind=Kind.UNREACHED, reason="no case runs its line")
        if bad is None:
            return row
        if bad.is_trouble or bad.kind in (Kind.TIMED_OUT, Kind.CRASHED):  # No check has shown it to be wrong.
            return dataclasses.replace(
                row, status="inconclusive", kind=bad.kind, reason=bad.reason, traceback=bad.traceback
            )
        # Any test would catch a mutant that does not even run, so it earns nothing.
        if bad.kind is Kind.RAISED or bad.status == "unsupported":
            return dataclasses.replace(row, status="info", kind=Kind.INVALID, reason=f"invalid: {bad.reason}")
        return dataclasses.replace(row, status="pass", kind=None, reason=f"caught by {bad.op} {bad.case}, {bad.check}")

    def label(self) -> str:
        return f"{self.case} {self.name.partition(': ')[2]}"
