"""An optimizer with `train()` and `eval()`: a visit to evaluation must leave the training as it was."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...row import Kind, Row
from .training import Training
from .trial import OptimizerTrial

_STEPS = 4  # The visit follows the last but one. After a single step, both modes have the same parameters.
_ROOM = 4  # A round trip may cost so many roundings of the largest values on its way.


def _is_near(got: Tensor, expected: Tensor, largest: Tensor, chance: float = 0.0) -> bool:
    rounding = torch.finfo(got.dtype).eps * float(largest.double().norm())
    return float((got.double() - expected.double()).norm()) <= _ROOM * max(rounding, chance)


def _after(trial: OptimizerTrial, steps: int) -> Training:
    training = Training(trial, keep_params=True)
    for number in range(steps):
        training.step(number)
    return training


def _fault(trial: OptimizerTrial) -> str | None:
    last = min(trial.plan.steps, _STEPS) - 1
    training = _after(trial, last)
    before = training.values()
    evaluated, evaluated_again, back = (training.in_mode(mode) for mode in (False, False, True))
    sizes = [torch.maximum(x.abs(), y.abs()) for x, y in zip(before, evaluated, strict=True)]
    for i, size in enumerate(sizes):
        if not _is_near(evaluated_again[i], evaluated[i], size):
            return f"a second eval() moves p{i} again"
        if not _is_near(back[i], before[i], size):
            return f"train() does not bring p{i} back from where eval() put it"
    training.step(last)
    unbroken, repeat = (_after(trial, last + 1).values() for _ in range(2))
    for i, got in enumerate(training.values()):
        chance = float((repeat[i].double() - unbroken[i].double()).norm())
        if not _is_near(got, unbroken[i], torch.maximum(sizes[i], unbroken[i].abs()), chance):
            return f"eval() and train() change the next step of p{i}"
    return None


def modes(trial: OptimizerTrial) -> Iterator[Row]:
    """Judge the round trip. The values after `eval()` are judged with the trajectory."""
    if fault := _fault(trial):
        yield trial.row("modes", "params", "fail", kind=Kind.BROKEN_PROPERTY, reason=fault)
        return
    yield trial.row("modes", "params", "pass", reason="eval() and then train() leave the training as it was")
    if not trial.judges_evaluation:
        reason = "the values after eval() are not judged, since the op has no `eval_params`"
        yield trial.row("modes", "evaluated", "info", reason=reason)
