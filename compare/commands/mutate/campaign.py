"""One `kerntwin mutate`: find the code that the ops run, sample its mutants, try each, and report."""

import contextlib
import dataclasses
import inspect
import json
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from triton.runtime.interpreter import InterpretedFunction

from ...checks.optimizer.training import Training
from ...checks.trial import Trial
from ...errors import CannotJudge
from ...harness.device import describe_machine, require_dtype
from ...op import Op
from ...ops.selection import find_op, select
from ...report.terminal import SLIGHT, progress
from ...result import Report, Row
from ...workers.pool import default_jobs, run_tasks
from ...workers.worker import Task
from .plant import Mutant
from .rules import mutations

EQUIVALENT = Path(__file__).with_name("equivalent.json")


def _functions_run(op: Op, suite: str, seed: int) -> Iterator[tuple[Any, tuple[int, str]]]:
    """(device function, (work, case)) for each function of the op's own package that a case runs."""
    rewrite, calls = InterpretedFunction.rewrite, Counter[Any]()

    def counting(self: Any) -> Any:
        calls[self.fn] += 1
        return rewrite(self)

    for _, case in select([op], suite, None):
        if case.gpu_gib or require_dtype("cpu", case.dtype):
            continue
        trial = Trial(op, case, "cpu", seed)
        calls.clear()
        with mock.patch.object(InterpretedFunction, "rewrite", counting):
            if op.stepper is None:
                trial.run()
            else:
                training = Training(trial)
                for t in range(min(trial.inputs["steps"], 6)):
                    training.step(t)
        work, package = calls.total() * (1 + len(case.checks)), op.kernel.__module__.split(".")[0]
        yield from ((fn, (work, case.name)) for fn in list(calls) if fn.__module__.split(".")[0] == package)


def _mutants(specs: Sequence[str], suite: str, seed: int) -> Iterator[tuple[str, Mutant]]:
    """Each mutant, with its file and line."""
    reach: dict[Any, list[tuple[int, str, str]]] = {}
    for spec in specs:
        for fn, (work, case) in _functions_run(find_op(spec), suite, seed):
            reach.setdefault(fn, []).append((work, spec, case))
    for fn in sorted(reach, key=lambda fn: (fn.__module__, fn.__name__)):
        lines, first = inspect.getsourcelines(fn)
        cases = tuple((spec, case) for _, spec, case in sorted(reach[fn]))
        for mutation in mutations("".join(lines)):
            where = f"{fn.__module__.replace('.', '/')}.py:{first + mutation.line - 1}"
            yield where, Mutant(fn.__module__, fn.__name__, mutation, cases)


def _outcome(task: Task, mutant: Mutant, rows: list[Row], equivalent: dict[str, str]) -> Row:
    change = f"{mutant.function}: {mutant.mutation.before} -> {mutant.mutation.after}"
    row = Row(task.op, task.case.split("#")[0], "mutant", change, "fail", f"survived ({mutant.mutation.rule})")
    if not rows:
        if (why := equivalent.get(change)) is None:
            return row
        return dataclasses.replace(row, status="info", reason=why if why.startswith(SLIGHT) else f"equivalent: {why}")
    caught = rows[0]
    if caught.check == "baseline":
        raise CannotJudge(caught.reason)
    # A mutant that does not even run would be caught by any test, so it earns the gate nothing.
    if caught.reason.startswith("the kernel raised") and "OutOfBounds" not in caught.reason:
        return dataclasses.replace(row, status="info", reason=f"invalid: {caught.reason}")
    return dataclasses.replace(row, status="pass", reason=f"caught by {caught.op} {caught.case}, {caught.check}")


def run_campaign(
    specs: Sequence[str], *, suite: str, sample: int | None, seed: int, jobs: int | None, timeout: float
) -> Report:
    start = time.monotonic()
    found = list(_mutants(specs, suite, seed))
    chosen = sorted(random.Random(seed).sample(range(len(found)), min(sample or len(found), len(found))))
    tasks = []
    for i in chosen:
        where, mutant = found[i]
        tasks.append(Task(mutant.cases[0][0], None, mutant.cases[0][0], f"{where}#{i}", seed, mutant=mutant))
    run = {"suite": suite, "seed": seed, "mutants": len(found), **describe_machine("cpu")}
    report, equivalent, done = Report([], run=run), json.loads(EQUIVALENT.read_text()), {}
    try:
        results = run_tasks(tasks, "cpu", jobs or default_jobs("cpu"), timeout)
        with progress(len(tasks)) as advance, contextlib.closing(results):
            for task, rows in results:
                done[task] = row = _outcome(task, task.mutant, rows, equivalent)
                advance(f"{row.case} {row.reason}")
    except KeyboardInterrupt:
        report.interrupted = True
    report.rows = [done[task] for task in tasks if task in done]
    report.ops = list(dict.fromkeys(row.op for row in report.rows if row.status != "info"))
    report.seconds = round(time.monotonic() - start, 1)
    return report
