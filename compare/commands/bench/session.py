"""One `kerntwin bench`: time each benchmark alone on the GPU, then verify them all in parallel."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ...declare import BaseOp, Benchmark
from ...errors import BadInput, CannotJudge
from ...harness.device import choose_device
from ...harness.machine import describe_machine
from ...ops.selection import matching, op_specs
from ...result import Report
from ...row import Row
from ...run_info import RunInfo
from ...workers.gather import Phase, gather
from ..request import RunRequest
from ..tasks import CaseTask
from .tables import only_verified, tables


@dataclass(frozen=True)
class BenchTask(CaseTask):
    job: str  # one of `jobs.JOBS`

    def rows(self, op: BaseOp) -> Iterator[Row]:
        from .jobs import JOBS  # This imports triton, which must wait for the device.

        benchmark = next(each for each in op.benchmarks if each.case.name == self.case)
        return JOBS[self.job](op, benchmark, self.request.device, self.request.seed)

    def label(self) -> str:
        return f"{self.job}: {super().label()}"


def run_benchmarks(
    specs: Sequence[str], *, kernel: str | None, pattern: str | None, seed: int, jobs: int | None, timeout: float
) -> Report:
    device = choose_device("auto")
    requests = {
        spec: RunRequest(spec, kernel, device, seed=seed, starts_ranks=False) for spec in op_specs(specs, kernel)
    }
    ops = {spec: request.prepare() for spec, request in requests.items()}
    if bare := [spec for spec in specs if not ops[spec].benchmarks]:
        raise BadInput(f"{bare[0]}: that op declares no benchmarks")
    if device != "cuda":
        raise CannotJudge("no GPU: torch sees no CUDA device, or TRITON_INTERPRET=1 is set. Only a GPU can be timed.")
    picked = matching([(op, each.case) for op in ops.values() for each in op.benchmarks], pattern)
    names = {(op.name, case.name) for op, case in picked}

    def tasks(job: str, asks: Callable[[Benchmark], object] = lambda benchmark: True) -> list[BenchTask]:
        return [
            BenchTask(requests[spec], op.name, each.case.name, ("bench",), job, gpu_gib=each.case.gpu_gib)
            for spec, op in ops.items()
            for each in op.benchmarks
            if (op.name, each.case.name) in names and asks(each)
        ]

    # Timing comes first, so that a peer's autotuner has the card to itself. A job that counts on an empty cache needs
    # a process of its own, and so a phase.
    cold = tasks("first call", lambda each: each.first_call) + tasks("new lengths", lambda each: each.other_lengths)
    phases: list[Phase] = [*(([task], 1) for task in cold), (tasks("time"), 1), (tasks("verify"), jobs)]
    run = RunInfo(seed=seed, pattern=pattern, kernel=kernel) | describe_machine(device)
    report = Report(list(dict.fromkeys(op.name for op, _ in picked)), run=run)
    gather(report, phases, timeout)
    report.rows = only_verified(report.rows)
    for table in tables(report.rows):
        report.add_table(table)
    return report
