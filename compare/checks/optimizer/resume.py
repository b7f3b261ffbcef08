"""A run that is saved, and resumed in a new optimizer with another seed, must equal the uninterrupted one."""

import io
from collections.abc import Iterator
from typing import Any

import torch

from ...harness.conditions import calling_kernel
from ...harness.failure import KernelFailure
from ...row import Kind, Row
from ..function.determinism import same_bits
from .training import Training
from .trial import OptimizerTrial

_STEPS_BEFORE_SAVING = 2
_STEPS_AFTER = 2


def _first_difference(trial: OptimizerTrial) -> str | None:
    """Say where the resumed run first leaves the uninterrupted one, if it does."""
    whole = Training(trial)
    for step in range(_STEPS_BEFORE_SAVING):
        whole.step(step)
    seed = trial.constructor.passed.get("seed")
    resumed = Training(trial) if seed is None else Training(trial, seed=seed + 1)
    for p, saved in zip(resumed.params, whole.params, strict=True):
        p.data.copy_(saved)
    with calling_kernel(trial):
        file = io.BytesIO()
        torch.save(whole.optimizer.state_dict(), file)
        file.seek(0)
        resumed.optimizer.load_state_dict(torch.load(file, weights_only=True))
    for step in range(_STEPS_BEFORE_SAVING, _STEPS_BEFORE_SAVING + _STEPS_AFTER):
        for i, pair in enumerate(zip(whole.step(step).updates, resumed.step(step).updates, strict=True)):
            if not same_bits(*pair):
                return f"saved after step {_STEPS_BEFORE_SAVING - 1}, its update of p{i} differs at step {step}"
    return None


def resume(trial: OptimizerTrial) -> Iterator[Row]:
    """Someone who brings an optimizer asks about its maths. So only the op's own optimizer can fail this check."""
    fields: dict[str, Any] = {"kind": Kind.NOT_REPEATABLE}
    try:
        difference = _first_difference(trial)
    except KernelFailure as failure:
        if failure.kind is Kind.OUT_OF_ROOM:
            raise
        difference, fields = str(failure), failure.fields()
    if difference is None:
        yield trial.row("resume", "updates", "pass", reason="equal bits after a save and a resume")
    else:
        fields["reason"] = f"does not survive a save and a resume: {difference}"
        yield trial.row("resume", "updates", "fail" if trial.op.own_kernel else "unsupported", **fields)
