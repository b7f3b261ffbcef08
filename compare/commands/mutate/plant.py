"""One mutant as a task: in a worker, run it in the place of its function, and see whether the gate fails."""

import dataclasses
import functools
import linecache
from collections.abc import Iterator
from dataclasses import dataclass

from ...checks.runner import exam_for, examine
from ...checks.trial import Exam
from ...errors import CannotJudge
from ...harness.patches import intercepting
from ...harness.patches.calls import Function
from ...ops.selection import find_op
from ...row import Kind, Row
from .excuses import Excuse
from .rules import Mutation


def _first_bad_row(exam: Exam) -> Row | None:
    exam.trial.restart()
    return next((row for row in examine(exam) if row.status == "fail" or row.is_trouble), None)


@functools.cache
def _exam(spec: str, kernel: str | None, name: str, seed: int) -> Exam:
    """Kept from one mutant to the next, with its budgets."""
    op = find_op(spec, kernel)
    exam = exam_for(op, next(case for case in op.cases if case.name == name), "cpu", seed)
    exam.trial.explains = False
    if row := _first_bad_row(exam):  # Such a case would catch everything.
        raise CannotJudge(f"{spec} {name} does not pass with no mutant planted: {row.reason}")
    return exam


@dataclass(frozen=True)
class Mutant:
    op: str
    case: str  # its file and line, which is what its row shows there
    function: tuple[str, str]  # the module, and the qualified name
    mutation: Mutation
    cases: tuple[tuple[str, str], ...]  # (op, case), for those that run the function, cheapest first
    kernel: str | None
    seed: int
    reached: bool = True  # whether any case runs its line
    excuse: Excuse | None = None
    gpu_gib: float = 0
    effort: int = 0
    family: None = None
    team: tuple[()] = ()

    @property
    def name(self) -> str:
        """Its key in a file of equivalent mutants."""
        return f"{'.'.join(self.function)}: {self.mutation.name}"

    def load(self) -> None:
        """Cases are loaded as they are reached, since most mutants fail the first."""

    def rows(self, loaded: None) -> Iterator[Row]:
        """The first row that is bad, or none if the mutant survives."""
        mutated = functools.cache(self._in_place_of)
        for spec, case in self.cases:
            exam = _exam(spec, self.kernel, case, self.seed)
            with intercepting(mutated):
                row = _first_bad_row(exam)
            if row:
                yield row
                return

    def _in_place_of(self, original: Function) -> Function | None:
        if (original.__module__, original.__qualname__) != self.function:
            return None
        source, filename = self.mutation.source + "\n", "<mutant>"
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)  # Triton reads the source.
        defined: dict[str, Function] = {}
        exec(compile(source, filename, "exec"), original.__globals__, defined)
        return defined[original.__name__]

    def finish(self, rows: list[Row]) -> list[Row]:
        survived = Row(self.op, self.case, "mutant", self.name, "fail", f"survived ({self.mutation.rule})")
        row = functools.partial(dataclasses.replace, survived)
        if not rows and self.excuse:
            return [row(status="info", **self.excuse._asdict())]
        if not rows:
            return [
                row(kind=Kind.SURVIVED) if self.reached else row(kind=Kind.UNREACHED, reason="no case runs its line")
            ]
        bad = rows[0]
        if bad.is_trouble or bad.kind in (Kind.TIMED_OUT, Kind.CRASHED):  # No check has shown it to be wrong.
            return [row(status="inconclusive", kind=bad.kind, reason=bad.reason, traceback=bad.traceback)]
        if bad.kind is Kind.RAISED:  # Any test would catch a mutant that does not even run, so it earns nothing.
            return [row(status="info", kind=Kind.INVALID, reason=f"invalid: {bad.reason}")]
        return [row(status="pass", reason=f"caught by {bad.op} {bad.case}, {bad.check}")]

    def label(self) -> str:
        return f"{self.case} {self.mutation.name}"
