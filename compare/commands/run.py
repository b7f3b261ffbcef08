"""One `kerntwin run`: select the cases, run them in workers, and gather the report."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..declare import Case, Op
from ..errors import BadInput
from ..files import is_dump, split_dump
from ..harness.device import choose_device
from ..harness.machine import describe_machine, source_digest
from ..ops.selection import find_ops, select
from ..result import Report, held_to_own_backward
from ..row import Row
from ..workers.gather import gather
from ..workers.turns import GIB_PER_RANK
from ..workers.worker import nursery_for
from .tasks import CaseTask, Pins, as_asked


def run_command(device: str, where: Pins, **flags: bool) -> tuple[str, ...]:
    given = (f"--{flag.replace('_', '-')}" for flag, is_set in flags.items() if is_set)
    return ("--device", device, *given, *(word for pin in where for word in ("--where", "=".join(pin))))


@dataclasses.dataclass(frozen=True)
class RunTask(CaseTask):
    forward_only: bool
    sanitize: bool
    where: Pins
    ranks: int | None = 0
    timeout: float = 900
    hosted: bool = False

    def load(self) -> Op:
        return as_asked(self.spec, self.kernel, self.where, self.forward_only, self.ranks)

    def rows(self, op: Op) -> Iterator[Row]:
        from ..checks.runner import judge_case  # These import triton, which must wait for the device.
        from ..harness.ranks.team import Launch, Team
        from .sanitize import sanitize

        launch, case = Launch(self.load, self.timeout, self.hosted), self.case_of(op)
        if not case.ranks:
            Team.dismiss_resting()
        yield from judge_case(op, case, self.device, self.seed, launch=launch)
        if self.sanitize and not (case.gpu_gib or case.ranks):  # It slows a kernel down too much for real sizes.
            yield sanitize(self, self.forward_only, self.where)


def _needs(op: Op, case: Case, device: str, hosted: bool) -> dict[str, Any]:
    """The fields by which a task is scheduled. Ranks that share the judge's card each have a CUDA context there."""
    ranks = case.ranks if device == "cuda" and not hosted else 0
    team = tuple(case.sharding.mesh(ranks) or ()) if ranks else ()
    return {"gpu_gib": case.gpu_gib + GIB_PER_RANK * ranks, "effort": _effort(op, case), "team": team}


def _effort(op: Op, case: Case) -> int:
    """Roughly how much a case compiles. One that differs from the usual case in its values alone compiles nothing."""
    if op.space and case.choice and (unusual := op.space.unusual(case.choice).keys() - {"dtype"}):
        if unusual <= {*op.space.regimes, "calls"} and not {"layout", "configs"} & {*case.checks}:
            return 0
    has_backward = isinstance(op, Op) and bool(op.differentiable) and case.gradients
    return 1 + 2 * has_backward + ("configs" in case.checks) + bool(case.gpu_gib)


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
    where: Mapping[str, str],
    ranks: int | None = None,
    hosted: bool = False,
) -> Report:
    """With `hosted`, the ranks are torchrun's, so cases take turns."""
    device, pins = choose_device(device), tuple(where.items())
    with contextlib.closing(nursery_for(device)) as nursery:
        found = {spec: op for spec, op in find_ops(specs, kernel).items() if specs or op.sharding or not ranks}
        ops = {spec: op.where(where).on_ranks(ranks) for spec, op in found.items()}
        if len({(op.name, case.name) for op in ops.values() for case in op.cases}) < sum(
            len(x.cases) for x in ops.values()
        ):
            raise BadInput(f"two of {', '.join(ops)} have the same op name and case name")
        spec_of = {id(op): spec for spec, op in ops.items()}
        options = run_command(device, pins, sanitize=sanitize, strict=strict, forward_only=forward_only)
        options += ("--ranks", str(ranks)) if ranks else ()
        command = ("run", "--suite", suite, *options)
        like = RunTask(
            "", kernel, "", "", 0, device, seed, command, forward_only, sanitize, pins, ranks, timeout, hosted
        )
        tasks = [
            dataclasses.replace(
                like, spec=spec_of[id(op)], op=op.name, case=case.name, **_needs(op, case, device, hosted)
            )
            for op, case in select(list(ops.values()), suite, pattern)
        ]
        # A pattern may leave an op out. One that was named, and has no case to run, was not judged.
        asked = list(dict.fromkeys(op.name for op in ops.values()))
        names = expected = asked if specs else list(dict.fromkeys(task.op for task in tasks))
        run = {"suite": suite, "seed": seed, "pattern": pattern, "kernel": kernel, "asked": asked, "shard": None}
        run |= {"strict": strict, "forward_only": forward_only, **describe_machine(device)}
        run |= {"where": dict(where)} if where else {}
        run |= {"ranks": ranks} if ranks else {}
        if shard:  # `merge` needs to know what the whole run covers, and of which code.
            modules = {spec.partition(":")[0].partition(".")[0] for spec in (*specs, kernel or "") if ":" in spec}
            dumps = [split_dump(spec)[1] for spec in specs if is_dump(spec)]
            source = source_digest({"torch_impl", "jax_ref", *modules}, dumps)
            run |= {"shard": list(shard), "expected": expected, "source": source}
            selected, tasks = bool(tasks), tasks[shard[0] - 1 :: shard[1]]
            names = names if not selected else list(dict.fromkeys(task.op for task in tasks))
        report = Report(names, run=run)
        gather(report, [(tasks, 1 if hosted else jobs)], timeout, nursery=nursery, second_tries=not hosted)
    report.rows = held_to_own_backward(report.rows)
    return report
