"""One `kerntwin run`: select the cases, run them in workers, and gather the report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..errors import BadInput
from ..files import is_dump, split_dump
from ..harness.device import choose_device
from ..harness.machine import describe_machine, source_digest
from ..op import Op
from ..ops.selection import find_ops, select
from ..result import Report, held_to_own_backward
from ..row import Row
from ..workers.gather import gather
from .tasks import CaseTask


@dataclass(frozen=True)
class RunTask(CaseTask):
    forward_only: bool
    sanitize: bool

    def rows(self, op: Op) -> Iterator[Row]:
        from ..checks.runner import exam_for, examine  # These import triton, which must wait for the device.
        from .sanitize import sanitize

        op = op.forward_only() if self.forward_only else op
        yield from examine(exam_for(op, self.case_of(op), self.device, self.seed))
        if self.sanitize and not self.gpu_gib:  # It slows a kernel down too much for real sizes.
            yield sanitize(self, self.forward_only)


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
    strict: bool,
    forward_only: bool,
) -> Report:
    device = choose_device(device)
    ops = find_ops(specs, kernel)
    spec_of = {(op.name, case.name): spec for spec, op in ops.items() for case in op.cases}
    if len(spec_of) < sum(len(op.cases) for op in ops.values()):
        raise BadInput(f"two of {', '.join(ops)} have the same op name and case name")
    flags = {"--sanitize": sanitize, "--strict": strict, "--forward-only": forward_only}
    command = ("run", "--suite", suite, "--device", device, *(flag for flag, given in flags.items() if given))
    tasks = [
        RunTask(
            spec_of[op.name, c.name], kernel, op.name, c.name, c.gpu_gib, device, seed, command, forward_only, sanitize
        )
        for op, c in select(list(ops.values()), suite, pattern)
    ]
    # A pattern may leave an op out. One that was named, and has no case to run, was not judged.
    asked = list(dict.fromkeys(op.name for op in ops.values()))
    names = expected = asked if specs else list(dict.fromkeys(task.op for task in tasks))
    run = {"suite": suite, "seed": seed, "pattern": pattern, "kernel": kernel, "asked": asked, "shard": None}
    run |= {"strict": strict, "forward_only": forward_only, **describe_machine(device)}
    if shard:  # `merge` needs to know what the whole run covers, and of which code.
        modules = {spec.partition(":")[0].partition(".")[0] for spec in (*specs, kernel or "") if ":" in spec}
        dumps = [split_dump(spec)[1] for spec in specs if is_dump(spec)]
        source = source_digest({"torch_impl", "jax_ref", *modules}, dumps)
        run |= {"shard": list(shard), "expected": expected, "source": source}
        selected, tasks = bool(tasks), tasks[shard[0] - 1 :: shard[1]]
        names = names if not selected else list(dict.fromkeys(task.op for task in tasks))
    report = Report(names, run=run)
    gather(report, [(tasks, jobs)], timeout)
    report.rows = held_to_own_backward(report.rows)
    return report
