"""One `kerntwin alarms`: run kernels that are known to be right over many seeds, and count what does not pass."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from ..declare import BaseOp
from ..harness.device import choose_device
from ..harness.machine import describe_machine
from ..ops.selection import op_specs
from ..report.text import percent
from ..result import Report, Table
from ..row import Row
from ..run_info import RunInfo
from ..workers.gather import gather
from .request import RunRequest
from .tasks import CaseTask

OWN, PLAIN = "own", "plain torch"
_LEAST_GIB = 1  # Small cases, each with two kernels, would otherwise crowd out one that needs most of the card.
_COLUMNS = ["op", "kernel", "runs of a case", "rows", "failed", "unjudged", "most budget used", "in"]


class AlarmTask(CaseTask):
    def case_name(self, who: str) -> str:
        return f"{self.case}, {who}, seed {self.request.seed}"

    def rows(self, op: BaseOp) -> Iterator[Row]:
        """The op's own kernel with every check, then its plain one against the same budgets."""
        from ..checks.runner import exam_for, examine  # This imports triton, which must wait for the device.

        exam = exam_for(op, case := self.case_of(op), self.request.device, self.request.seed)
        for who, kernel in ((OWN, op.kernel), (PLAIN, op.plain)):
            if kernel is not None:
                exam.trial.restart(op.with_kernel(kernel))
                for row in examine(exam):
                    yield dataclasses.replace(row, case=self.case_name(who), error_map=None, curves=None)
                exam.trial.case = dataclasses.replace(case, checks=())

    def finish(self, rows: list[Row]) -> list[Row]:
        return [dataclasses.replace(row, repeat=f"{row.repeat} --seeds 1") for row in super().finish(rows)]

    def label(self) -> str:
        return f"{super().label()}, seed {self.request.seed}"


def _line(op: str, who: str, rows: Sequence[Row]) -> list[object]:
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
    tasks = []
    for spec in op_specs(specs, None):
        request = RunRequest(spec, device=device, suite=suite, pattern=pattern, starts_ranks=False)
        op, command = request.prepare(), ("alarms", "--suite", suite, *request.flags())
        for case, each_seed in itertools.product(request.cases(op), range(seed, seed + seeds)):
            seeded, gpu_gib = dataclasses.replace(request, seed=each_seed), max(case.gpu_gib, _LEAST_GIB)
            tasks.append(AlarmTask(seeded, op.name, case.name, command, gpu_gib=gpu_gib))
    run = RunInfo(suite=suite, seed=seed, seeds=seeds, pattern=pattern) | describe_machine(device)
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
