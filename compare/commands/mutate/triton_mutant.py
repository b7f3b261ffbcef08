"""Mutants of Triton functions: finding the code that the ops run, and running a changed copy in its place."""

import contextlib
import functools
import inspect
import linecache
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from ...checks.runner import exam_for, examine, unavailable
from ...checks.trial import Exam
from ...errors import CannotJudge, is_library
from ...harness.failure import KernelFailure
from ...harness.patches import intercepting
from ...harness.patches.calls import Function
from ...ops.selection import find_op, find_ops, select
from ...row import Kind, Row
from .mutant import Mutant
from .rules import mutations

Tracer = Callable[[FrameType, str, object], Any]  # as `sys.settrace` takes it


class _Use(NamedTuple):
    """A case that runs a function. The cheapest sorts first."""

    cost: int
    op: str  # as the command line names it
    case: str


def _first_bad_row(exam: Exam, refuses: bool) -> Row | None:
    """A mutant that raises on an optional case seems to refuse it."""
    exam.trial.restart()
    rows = examine(exam)
    return next(
        (x for x in rows if x.status == "fail" or x.is_trouble or (x.kind is Kind.REFUSED and not refuses)), None
    )


@functools.cache
def _exam(spec: str, kernel: str | None, name: str, seed: int) -> tuple[Exam, bool]:
    """Return the exam, which keeps its budgets from mutant to mutant, and whether the kernel refuses any of it."""
    op = find_op(spec, kernel)
    exam = exam_for(op, next(case for case in op.cases if case.name == name), "cpu", seed)
    exam.trial.explains = False
    rows = list(examine(exam))
    if bad := [row for row in rows if row.status == "fail" or row.is_trouble]:  # Such a case would catch everything.
        raise CannotJudge(f"{spec} {name} does not pass with no mutant planted: {bad[0].reason}")
    return exam, any(row.kind is Kind.REFUSED for row in rows)


@dataclass(frozen=True, kw_only=True)
class TritonMutant(Mutant):
    function: tuple[str, str]  # its module, and its qualified name
    source: str  # of the whole function, mutated
    uses: tuple[_Use, ...]
    kernel: str | None

    def first_bad_row(self) -> Row | None:
        mutated = functools.cache(self._in_place_of)
        for use in self.uses:
            exam, refuses = _exam(use.op, self.kernel, use.case, self.seed)
            with intercepting(mutated):
                if row := _first_bad_row(exam, refuses):
                    return row
        return None

    def _in_place_of(self, original: Function) -> Function | None:
        if (original.__module__, original.__qualname__) != self.function:
            return None
        source, filename = self.source + "\n", "<mutant>"
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)  # Triton reads the source.
        defined: dict[str, Function] = {}
        exec(compile(source, filename, "exec"), original.__globals__, defined)
        return defined[original.__name__]


@contextlib.contextmanager
def _noting_lines(calls: Sequence[Function], lines: set[tuple[str, int]]) -> Iterator[None]:
    """Add to `lines` the (file, line) of whatever runs in a function that is the latest of `calls` as it starts."""

    def in_function(frame: FrameType, event: str, argument: object) -> Tracer:
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return in_function

    def on_call(frame: FrameType, event: str, argument: object) -> Tracer | None:
        return in_function if calls and frame.f_code.co_name == calls[-1].__name__ else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


def find_triton_mutants(specs: Sequence[str], kernel: str | None, suite: str, seed: int) -> list[TritonMutant]:
    """The mutants of each Triton function that a case of these ops runs, but for Triton's own functions."""
    uses: dict[Function, list[_Use]] = defaultdict(list)
    lines_run: set[tuple[str, int]] = set()
    for spec, op in find_ops(specs, kernel).items():
        for case in (case for _, case in select([op], suite, None) if not unavailable(case, "cpu")):
            calls: list[Function] = []
            # A case that is refused runs nothing, and one that fails is told of when its first mutant is tried.
            with intercepting(calls.append), _noting_lines(calls, lines_run), contextlib.suppress(KernelFailure):
                exam_for(op, case, "cpu", seed).exercise()
            for function in {function for function in calls if not is_library(function.__module__)}:
                uses[function].append(_Use(len(calls) * (1 + len(case.checks)), spec, case.name))

    mutants = []
    for function in sorted(uses, key=lambda function: (function.__module__, function.__qualname__)):
        lines, first_line = inspect.getsourcelines(function)
        module, file, cheapest_first = function.__module__, function.__code__.co_filename, sorted(uses[function])
        mutants += [
            TritonMutant(
                op=cheapest_first[0].op,
                case=f"{module.replace('.', '/')}.py:{first_line + mutation.line - 1}",
                name=f"{module}.{function.__qualname__}: {mutation.name}",
                rule=mutation.rule,
                seed=seed,
                reached=any((file, first_line + line - 1) in lines_run for line in mutation.statement),
                function=(module, function.__qualname__),
                source=mutation.source,
                uses=tuple(cheapest_first),
                kernel=kernel,
            )
            for mutation in mutations(textwrap.dedent("".join(lines)))
        ]
    if not mutants:
        raise CannotJudge("there is nothing to mutate: no case ran a Triton function in the interpreter")
    return mutants
