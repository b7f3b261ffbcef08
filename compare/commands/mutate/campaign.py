"""One `kerntwin mutate`: find the code that the ops run, sample its mutants, try each, and report."""

import contextlib
import dataclasses
import inspect
import random
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ...checks.runner import exam_for, unavailable
from ...errors import CannotJudge, is_library
from ...harness.failure import KernelFailure
from ...harness.machine import describe_machine
from ...harness.patches import intercepting
from ...harness.patches.calls import Function
from ...op import Op
from ...ops.selection import find_ops, select
from ...result import Report
from ...workers.gather import gather
from .excuses import OURS, read_excuses
from .plant import Mutant
from .rules import mutations


def _functions_run(op: Op, suite: str, seed: int) -> Iterator[tuple[Function, int, str]]:
    """(function, the case's work, the case) for each Triton function that a case runs, but for Triton's own."""
    for _, case in select([op], suite, None):
        if unavailable(case, "cpu"):
            continue
        calls: list[Function] = []
        with intercepting(calls.append), contextlib.suppress(KernelFailure):  # A refused case runs nothing.
            exam_for(op, case, "cpu", seed).exercise()
        work = len(calls) * (1 + len(case.checks))
        yield from ((function, work, case.name) for function in Counter(calls) if not is_library(function.__module__))


def find_mutants(ops: Mapping[str, Op], kernel: str | None, suite: str, seed: int) -> Iterator[Mutant]:
    reach: dict[Function, list[tuple[int, str, str]]] = {}
    for spec, op in ops.items():
        for function, work, case in _functions_run(op, suite, seed):
            reach.setdefault(function, []).append((work, spec, case))
    for function in sorted(reach, key=lambda function: (function.__module__, function.__qualname__)):
        lines, first = inspect.getsourcelines(function)
        module, cases = function.__module__, tuple((spec, case) for _, spec, case in sorted(reach[function]))
        for mutation in mutations(textwrap.dedent("".join(lines))):
            where = f"{module.replace('.', '/')}.py:{first + mutation.line - 1}"
            yield Mutant(cases[0][0], where, (module, function.__qualname__), mutation, cases, kernel, seed)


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
