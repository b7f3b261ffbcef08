"""Running the checks on one case, in this process."""

from collections.abc import Callable, Iterator

import torch

from ..errors import describe
from ..harness.device import require_dtype
from ..op import Case, Op
from ..result import Row
from .function import accuracy, configs, determinism, layout, memory, stages
from .optimizer import convergence, resume, trajectory
from .trial import KernelFailure, Trial

Check = Callable[[Trial], Iterator[Row]]
_EXTRA: dict[str, Check] = {
    "determinism": determinism.determinism,
    "stale": memory.stale,
    "layout": layout.layout,
    "configs": configs.configs,
}


def _plan(trial: Trial) -> Iterator[tuple[str, Check]]:
    """The checks in order. Each is chosen once the earlier ones have run."""
    asked = trial.case.checks
    if trial.op.stepper is not None:
        yield (
            ("convergence", convergence.convergence)
            if "target" in trial.inputs
            else ("trajectory", trajectory.trajectory)
        )
        if "determinism" in asked and not trial.failed:
            yield "resume", resume.resume
        return
    yield "accuracy", accuracy.outputs
    if "first" not in vars(trial):  # The kernel gave no result.
        return
    forward_failed = trial.failed
    yield "gradients", accuracy.gradients
    yield "memory", memory.memory
    if "stages" in asked or forward_failed:
        yield "stages", stages.stages
    for name, check in _EXTRA.items():
        if name in asked and not trial.failed:  # After a failure they would only repeat it, under misleading names.
            yield name, check


def check_case(op: Op, case: Case, device: str, seed: int) -> Iterator[Row]:
    """Every row of one case. Nothing that the kernel or the reference raises gets out."""
    return check_trial(Trial(op, case, device, seed))


def check_trial(trial: Trial) -> Iterator[Row]:
    case, device = trial.case, trial.device
    if refusal := require_dtype(device, case.dtype) or ("it needs a GPU" if case.gpu_gib and device == "cpu" else None):
        yield trial.row("accuracy", "", "unsupported", reason=refusal)
        return
    name = "inputs"
    try:
        for name, check in _plan(trial):
            try:
                with torch.enable_grad():
                    rows = list(check(trial))
            except KernelFailure as failure:
                rows = [trial.failure_row(name, failure)]
            trial.failed |= any(row.status == "fail" for row in rows)
            yield from rows
    except Exception as error:
        yield trial.row(name, "", "fail", reason=f"the check itself broke, outside the kernel: {describe(error)}")
