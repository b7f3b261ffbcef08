"""One `kerntwin bench`: time each benchmark alone on the GPU, then verify them all in parallel."""

import contextlib
import dataclasses
import shlex
import time
from collections.abc import Sequence

from ...errors import BadInput, CannotJudge
from ...harness.device import choose_device, describe_machine
from ...ops.selection import find_ops, matching
from ...report.terminal import progress
from ...result import Report, Row
from ...workers.pool import default_jobs, run_tasks
from ...workers.worker import Task
from .tables import only_verified, tables


def _repeat(task: Task) -> str:
    kernel = ["--kernel", task.kernel] if task.kernel else []
    return shlex.join(["kerntwin", "bench", task.spec, *kernel, "--seed", str(task.seed), "-k", task.case])


def run_benchmarks(
    specs: Sequence[str], *, kernel: str | None, pattern: str | None, seed: int, jobs: int | None, timeout: float
) -> Report:
    start, device = time.monotonic(), choose_device("auto")
    ops = find_ops(specs, kernel)
    if bare := [spec for spec in specs if not ops[spec].benchmarks]:
        raise BadInput(f"{bare[0]}: that op declares no benchmarks")
    if device != "cuda":
        raise CannotJudge("no GPU: torch sees no CUDA device, or TRITON_INTERPRET=1 is set. Only a GPU can be timed.")
    picked = matching([(op, each.case) for op in ops.values() for each in op.benchmarks], pattern)
    names = {(op.name, case.name) for op, case in picked}
    chosen = {
        Task(spec, kernel, op.name, each.case.name, seed, each.case.gpu_gib): each
        for spec, op in ops.items()
        for each in op.benchmarks
        if (op.name, each.case.name) in names
    }
    # Timing comes first, so that a peer's autotuner has the card to itself. A first call needs a process of its own.
    phases = [
        *(([task._replace(bench="first call")], 1) for task, each in chosen.items() if each.first_call),
        ([task._replace(bench="time") for task in chosen], 1),
        ([task._replace(bench="verify") for task in chosen], jobs or default_jobs(device)),
    ]
    run = {"seed": seed, "pattern": pattern, "kernel": kernel, **describe_machine(device)}
    report = Report(list(dict.fromkeys(task.op for task in chosen)), run=run)
    done: dict[Task, list[Row]] = {task: [] for task in chosen}
    try:
        with progress(sum(len(tasks) for tasks, _ in phases)) as advance:
            for tasks, workers in phases:
                with contextlib.closing(run_tasks(tasks, device, workers, timeout)) as results:
                    for task, rows in results:
                        done[task._replace(bench=None)] += [dataclasses.replace(x, repeat=_repeat(task)) for x in rows]
                        advance(f"{task.bench}: {task.op} {task.case}")
    except KeyboardInterrupt:
        report.interrupted = True
    report.rows = only_verified([row for rows in done.values() for row in rows])
    report.run["evidence"] = [dataclasses.asdict(table) for table in tables(report.rows)]
    report.seconds = round(time.monotonic() - start, 1)
    return report
