"""One `kerntwin run`: select the cases, run them in workers, and gather the report."""

import contextlib
import dataclasses
import shlex
import time
from collections.abc import Sequence

from ..errors import BadInput
from ..harness.device import choose_device, describe_machine
from ..ops.selection import find_ops, select
from ..report.terminal import progress
from ..result import Report, Row
from ..workers.pool import default_jobs, run_tasks
from ..workers.worker import Task


def _repeat(task: Task, suite: str, device: str) -> str:
    kernel = ["--kernel", task.kernel] if task.kernel else []
    words = ["run", task.spec, *kernel, "--suite", suite, "--device", device, "--seed", str(task.seed), "-k", task.case]
    return shlex.join(["kerntwin", *words, *["--sanitize"] * task.sanitize])


def run_suite(
    specs: Sequence[str],
    *,
    suite: str,
    device: str,
    kernel: str | None,
    pattern: str | None,
    seed: int,
    jobs: int | None,
    timeout: float,
    shard: tuple[int, int] | None,
    sanitize: bool,
) -> Report:
    start = time.monotonic()
    device = choose_device(device)
    ops = find_ops(specs, kernel)
    spec_of = {(op.name, case.name): spec for spec, op in ops.items() for case in op.cases}
    if len(spec_of) < sum(len(op.cases) for op in ops.values()):
        raise BadInput(f"two of {', '.join(ops)} have the same op name and case name")
    asked, selected = list(dict.fromkeys(op.name for op in ops.values())), select(list(ops.values()), suite, pattern)
    tasks = [Task(spec_of[op.name, c.name], kernel, op.name, c.name, seed, c.gpu_gib, sanitize) for op, c in selected]
    if shard:
        tasks = tasks[shard[0] - 1 :: shard[1]]
    # A pattern or a shard may leave an op out. One that was named, and has no case to run, was not judged.
    names = asked if specs and not shard else list(dict.fromkeys(task.op for task in tasks))
    run = {"suite": suite, "seed": seed, "pattern": pattern, "kernel": kernel, "asked": asked}
    report = Report(names, run=run | {"shard": shard and list(shard)} | describe_machine(device))

    done: dict[Task, list[Row]] = {}
    try:
        results = run_tasks(tasks, device, jobs or default_jobs(device), timeout)
        with progress(len(tasks)) as advance, contextlib.closing(results):
            for task, rows in results:
                done[task] = [dataclasses.replace(row, repeat=_repeat(task, suite, device)) for row in rows]
                advance(f"{task.op} {task.case}{': FAIL' if any(row.status == 'fail' for row in rows) else ''}")
    except KeyboardInterrupt:
        report.interrupted = True
    report.rows = [row for task in tasks for row in done.get(task, [])]
    report.seconds = round(time.monotonic() - start, 1)
    return report
