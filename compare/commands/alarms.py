"""One `kerntwin alarms`: run kernels that are known to be right over many seeds, and count what does not pass."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from ..declare import Op
from ..harness.device import choose_device
from ..harness.machine import describe_machine
from ..ops.selection import find_ops, select
from ..report.digest import percent
from ..result import Report, Table
from ..row import Row
from ..workers.gather import gather
from .tasks import CaseTask

OWN, PLAIN = "own", "plain torch"
_LEAST_GIB = 1  # Small cases, each with two kernels, would otherwise crowd out one that needs most of the card.
_COLUMNS = ["op", "kernel", "runs of a case", "rows", "failed", "unjudged", "most budget used", "in"]


class AlarmTask(CaseTask):
    def case_name(self, who: str) -> str:
        return f"{self.case}, {who}, seed {self.seed}"

    def rows(self, op: Op) -> Iterator[Row]:
        """The op's own kernel with every check, then its plain one against the same budgets."""
        from ..checks.runner import exam_for, examine  # This imports triton, which must wait for the device.

        exam = exam_for(op, case := self.case_of(op), self.device, self.seed)
        for who, kernel in ((OWN, op.kernel), (PLAIN, op.plain)):
            if kernel is not None:
                exam.trial.restart(op.with_kernel(kernel))
                for row in examine(exam):
                    yield dataclasses.replace(row, case=self.case_name(who), error_map=None, curves=None)
                exam.trial.case = dataclasses.replace(case, checks=())

    def finish(self, rows: list[Row]) -> list[Row]:
        return [dataclasses.replace(row, repeat=f"{row.repeat} --seeds 1") for row in super().finish(rows)]

    def label(self) -> str:
        return f"{super().label()}, seed {self.seed}"


def _line(op: str, who: str, rows: Sequence[Row]) -> list[Any]:
    worst = max(rows, key=lambda row: (row.status != "info", row.severity))
    failed, unjudged = sum(row.status == "fail" for row in rows), sum(row.unjudged for row in rows)
    counts = [len({row.case for row in rows}), sum(row.status != "info" for row in rows), failed, unjudged]
    return [op, who, *counts, percent(worst.budget_used), f"{worst.case}: {worst.tensor}"]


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
    device = choose_device(device)
    command = ("alarms", "--suite", suite, "--device", device)
    tasks = [
        AlarmTask(spec, None, op.name, case.name, max(case.gpu_gib, _LEAST_GIB), device, each, command)
        for spec, op in find_ops(specs, None).items()
        for _, case in select([op], suite, pattern)
        for each in range(seed, seed + seeds)
    ]
    run = {"suite": suite, "seed": seed, "seeds": seeds, "pattern": pattern, **describe_machine(device)}
    report = Report(list(dict.fromkeys(task.op for task in tasks)), run=run)
    done = gather(report, [(tasks, jobs)], timeout, second_tries=True)
    found: dict[tuple[str, str], list[Row]] = {}
    for task in tasks:
        for row in done.get(task, []):
            found.setdefault((row.op, PLAIN if row.case == task.case_name(PLAIN) else OWN), []).append(row)
    report.rows = [row for key in sorted(found) for row in found[key]]
    lines = [_line(*key, found[key]) for key in sorted(found)]
    report.add_table(Table(f"Seeds {seed} to {seed + seeds - 1}", _COLUMNS, lines))
    return report
