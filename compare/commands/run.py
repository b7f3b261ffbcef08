"""One `kerntwin run`: select the cases, run them in workers, and gather the report."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from ..declare import BaseOp, Case, Op
from ..errors import BadInput
from ..files import is_dump, split_dump
from ..harness.machine import describe_machine, source_digest
from ..ops.selection import find_op, op_specs, select
from ..result import Report, held_to_own_backward
from ..row import Row
from ..workers.gather import gather
from ..workers.scheduler import GIB_PER_RANK
from ..workers.worker import fork_server_for
from .request import RunRequest
from .tasks import CaseTask


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunTask(CaseTask):
    sanitize: bool = False
    timeout: float = 900
    hosted: bool = False  # The ranks are torchrun's.

    def rows(self, op: BaseOp) -> Iterator[Row]:
        from ..checks.runner import judge_case  # These import triton, which must wait for the device.
        from ..harness.ranks.team import Launch, Team
        from .sanitize import sanitize

        launch, case = Launch(self.load, self.timeout, self.hosted), self.case_of(op)
        if not case.ranks:
            Team.dismiss_resting()
        yield from judge_case(op, case, self.request.device, self.request.seed, launch=launch)
        if self.sanitize and not (case.gpu_gib or case.ranks):  # It slows a kernel down too much for real sizes.
            yield sanitize(self)


def _effort(op: BaseOp, case: Case) -> int:
    """Roughly how much a case compiles. One that differs from the usual case in its values alone compiles nothing."""
    if op.space and case.choice and (unusual := op.space.unusual(case.choice).keys() - {"dtype"}):
        if unusual <= {*op.space.regimes, "calls"} and not {"layout", "configs", "frozen", "compiled"} & {*case.checks}:
            return 0
    effort = 1
    if isinstance(op, Op) and op.differentiable and case.gradients:
        effort += 2
    if "configs" in case.checks:
        effort += 1
    if case.gpu_gib:
        effort += 1
    return effort


def _task(request: RunRequest, op: BaseOp, case: Case, sanitize: bool, timeout: float, hosted: bool) -> RunTask:
    command = ("run", "--suite", request.suite, *request.flags())
    if sanitize:
        command += ("--sanitize",)
    gpu_gib, team = case.gpu_gib, tuple[int, ...]()
    if case.sharding and request.device == "cuda" and not hosted:  # Each rank has a CUDA context on the judge's card.
        gpu_gib, team = gpu_gib + GIB_PER_RANK * case.ranks, tuple(case.sharding.mesh(case.ranks) or ())
    return RunTask(
        request,
        op.name,
        case.name,
        command,
        gpu_gib=gpu_gib,
        effort=_effort(op, case),
        team=team,
        sanitize=sanitize,
        timeout=timeout,
        hosted=hosted,
    )


def _source(specs: Sequence[str], kernel: str | None) -> str:
    """A hash of the code and the dumps that the run judges, by which `merge` tells that its parts belong together."""
    modules = {spec.partition(":")[0].partition(".")[0] for spec in (*specs, kernel or "") if ":" in spec}
    dumps = [split_dump(spec)[1] for spec in specs if is_dump(spec)]
    return source_digest({"torch_impl", "jax_ref", *modules}, dumps)


def run_suite(
    specs: Sequence[str],
    options: RunRequest,
    *,
    jobs: int | None,
    timeout: float,
    part: tuple[int, int] | None,
    sanitize: bool,
    hosted: bool = False,
) -> Report:
    """Judge the named ops, or else all of ours.

    Args:
        specs: The ops as the command line names them.
        options: The request for each of them, but for its `op`.
        jobs: How many workers to start. None leaves that to the machine.
        timeout: The seconds that a kernel may take on one case.
        part: I and N of `--shard`.
        sanitize: Whether to run each small case under compute-sanitizer too.
        hosted: Whether the ranks are torchrun's, so that cases must take turns.
    """
    kernel = None if options.kernel is None else str(options.kernel)
    with contextlib.closing(fork_server_for(options.device)) as fork_server:
        named = op_specs(specs, kernel)
        if options.ranks and not specs:
            named = [spec for spec in named if find_op(spec).sharding]
        requests = [dataclasses.replace(options, op=spec) for spec in named]
        ops = [request.prepare() for request in requests]
        if len({(op.name, case.name) for op in ops for case in op.cases}) < sum(len(op.cases) for op in ops):
            raise BadInput(f"two of {', '.join(named)} have the same op name and case name")
        request_of = {id(op): request for op, request in zip(ops, requests, strict=True)}
        selected = select(ops, options.suite, options.pattern)
        tasks = [_task(request_of[id(op)], op, case, sanitize, timeout, hosted) for op, case in selected]

        run = options.as_run_info() | describe_machine(options.device)
        run["asked"], run["shard"] = list(dict.fromkeys(op.name for op in ops)), None
        # A pattern may leave an op out. One that was named, and has no case to run, was not judged.
        names = run["asked"] if specs else list(dict.fromkeys(task.op for task in tasks))
        if part:
            run["shard"], run["expected"], run["source"] = list(part), names, _source(specs, kernel)
            tasks = tasks[part[0] - 1 :: part[1]]
            if selected:
                names = list(dict.fromkeys(task.op for task in tasks))
        report = Report(names, run=run)
        gather(report, [(tasks, 1 if hosted else jobs)], timeout, fork_server=fork_server, second_tries=not hosted)
    report.rows = held_to_own_backward(report.rows)
    return report
