"""One `kerntwin mutate`: find the code that the ops run, sample its mutants, try each, and report."""

import contextlib
import dataclasses
import inspect
import random
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from ...checks.runner import exam_for, unavailable
from ...declare import Op
from ...errors import CannotJudge, is_library
from ...harness.failure import KernelFailure
from ...harness.machine import describe_machine
from ...harness.patches import intercepting
from ...harness.patches.calls import Function
from ...ops.selection import find_ops, select
from ...result import Report
from ...workers.gather import gather
from .excuses import OURS, read_excuses
from .plant import Mutant
from .rules import mutations


@contextlib.contextmanager
def _noting_lines(calls: Sequence[Function], lines: set[tuple[str, int]]) -> Iterator[None]:
    """Add to `lines` the (file, line) of whatever runs in a function that is the latest of `calls` as it starts."""

    def in_function(frame: FrameType, event: str, argument: object) -> Any:
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return in_function

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: in_function if calls and frame.f_code.co_name == calls[-1].__name__ else None)
    try:
        yield
    finally:
        sys.settrace(before)


def find_mutants(ops: Mapping[str, Op], kernel: str | None, suite: str, seed: int) -> Iterator[Mutant]:
    """Those of each Triton function that a case runs, but for Triton's own."""
    reach: dict[Function, list[tuple[int, str, str]]] = {}
    ran: set[tuple[str, int]] = set()
    for spec, op in ops.items():
        for case in (case for _, case in select([op], suite, None) if not unavailable(case, "cpu")):
            calls: list[Function] = []
            # A case that is refused runs nothing, and one that fails is told of when its first mutant is tried.
            with intercepting(calls.append), _noting_lines(calls, ran), contextlib.suppress(KernelFailure):
                exam_for(op, case, "cpu", seed).exercise()
            for function in {function for function in calls if not is_library(function.__module__)}:
                reach.setdefault(function, []).append((len(calls) * (1 + len(case.checks)), spec, case.name))
    for function in sorted(reach, key=lambda function: (function.__module__, function.__qualname__)):
        lines, first = inspect.getsourcelines(function)
        module, cases = function.__module__, tuple((spec, case) for _, spec, case in sorted(reach[function]))
        for mutation in mutations(textwrap.dedent("".join(lines))):
            where = f"{module.replace('.', '/')}.py:{first + mutation.line - 1}"
            reached = any((function.__code__.co_filename, first + line - 1) in ran for line in mutation.statement)
            yield Mutant(cases[0][0], where, (module, function.__qualname__), mutation, cases, kernel, seed, reached)


def run_campaign(
    specs: Sequence[str],
    *,
    kernel: str | None,
    suite: str,
    sample: int | None,
    seed: int,
    jobs: int | None,
    equivalent: Path | None,
    timeout: float,
) -> Report:
    theirs = read_excuses(equivalent) if equivalent else {}
    excuses = {name: excuse for path in OURS for name, excuse in read_excuses(path).items()} | theirs
    found = list(find_mutants(find_ops(specs, kernel), kernel, suite, seed))
    if not found:
        raise CannotJudge("there is nothing to mutate: no case ran a Triton function in the interpreter")
    chosen = sorted(random.Random(seed).sample(range(len(found)), min(sample or len(found), len(found))))
    tasks = [dataclasses.replace(found[i], excuse=excuses.get(found[i].name)) for i in chosen]
    unused = sorted(set(theirs) - {mutant.name for mutant in found})
    notes = [f"{equivalent}: no mutant is named {name!r}" for name in unused]
    report = Report(
        [], run={"suite": suite, "seed": seed, "mutants": len(found), "notes": notes, **describe_machine("cpu")}
    )
    gather(report, [(tasks, jobs)], timeout)
    report.ops = list(dict.fromkeys(row.op for row in report.rows if row.decides))
    return report
