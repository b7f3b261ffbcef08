"""One `kerntwin alarms`: run kernels that are known to be right over many seeds, and count what does not pass."""

import contextlib
import dataclasses
import shlex
import time
from collections.abc import Iterator, Sequence
from typing import Any

from ..harness.device import choose_device, describe_machine
from ..op import Case, Op
from ..ops.selection import find_ops, select
from ..report.terminal import progress
from ..result import Report, Row, Table
from ..workers.pool import default_jobs, run_tasks
from ..workers.worker import Task

OWN, PLAIN = "own", "plain torch"
_COLUMNS = ["op", "kernel", "runs of a case", "rows", "failed", "unjudged", "most budget used", "in"]


def rows_of_seed(op: Op, case: Case, device: str, seed: int) -> Iterator[Row]:
    """In a worker: the op's own kernel with every check, then its plain one against the same budgets.

    Each row's case gets the kernel and the seed added to it.
    """
    from ..checks.runner import check_trial  # This imports triton, which must wait until the device is chosen.
    from ..checks.trial import Trial

    trial = Trial(op, case, device, seed)
    for who, kernel in ((OWN, op.kernel), (PLAIN, op.plain)):
        if kernel is not None:
            trial.swap_kernel(op.with_kernel(kernel))
            for row in check_trial(trial):
                yield dataclasses.replace(row, case=f"{case.name}, {who}, seed {seed}", error_map=None, curves=None)
            trial.case = dataclasses.replace(case, checks=())


def _line(op: str, who: str, rows: Sequence[Row]) -> list[Any]:
    worst = max((row for row in rows if row.status != "info"), key=lambda row: row.budget_used or 0, default=rows[0])
    judged, failed, unjudged = (
        sum(row.status in kinds for row in rows)
        for kinds in (["pass", "fail"], ["fail"], ["inconclusive", "unsupported"])
    )
    counts = [len({row.case for row in rows}), judged + unjudged, failed, unjudged]
    return [op, who, *counts, f"{worst.budget_used or 0:.0%}", f"{worst.case}: {worst.tensor}"]


def count_alarms(
    specs: Sequence[str],
    *,
    suite: str,
    device: str,
    pattern: str | None,
    seed: int,
    seeds: int,
    jobs: int | None,
    timeout: float,
) -> Report:
    start, device = time.monotonic(), choose_device(device)
    tasks = [
        Task(spec, None, op.name, case.name, each, case.gpu_gib, alarms=True)
        for spec, op in find_ops(specs, None).items()
        for _, case in select([op], suite, pattern)
        for each in range(seed, seed + seeds)
    ]
    run = {"suite": suite, "seed": seed, "seeds": seeds, "pattern": pattern, **describe_machine(device)}
    report = Report(list(dict.fromkeys(task.op for task in tasks)), run=run)
    found: dict[tuple[str, str], list[Row]] = {}
    try:
        results = run_tasks(tasks, device, jobs or default_jobs(device), timeout)
        with progress(len(tasks)) as advance, contextlib.closing(results):
            for task, rows in results:
                words = [task.spec, "--suite", suite, "--device", device, "--seed", str(task.seed), "-k", task.case]
                repeat = shlex.join(["kerntwin", "alarms", *words, "--seeds", "1"])
                for row in rows:
                    who = PLAIN if f", {PLAIN}, " in row.case else OWN
                    found.setdefault((row.op, who), []).append(dataclasses.replace(row, repeat=repeat))
                failed = ": FAIL" * any(row.status == "fail" for row in rows)
                advance(f"{task.op} {task.case}, seed {task.seed}{failed}")
    except KeyboardInterrupt:
        report.interrupted = True
    report.rows = [row for key in sorted(found) for row in found[key]]
    lines = [_line(*key, found[key]) for key in sorted(found)]
    report.run["evidence"] = [dataclasses.asdict(Table(f"Seeds {seed} to {seed + seeds - 1}", _COLUMNS, lines))]
    report.seconds = round(time.monotonic() - start, 1)
    return report
