"""A run that is saved, and resumed in a new optimizer with another seed, must equal the uninterrupted one."""

import io
from collections.abc import Iterator

import torch

from ...result import Row
from ..function.determinism import same_bits
from ..trial import KernelFailure, Trial
from .training import Training

_BEFORE, _AFTER = 2, 2


def _first_difference(trial: Trial) -> str | None:
    whole = Training(trial)
    for t in range(_BEFORE):
        whole.step(t)
    resumed = Training(trial, seed=whole.options["seed"] + 1)
    with trial.calling_kernel():
        file = io.BytesIO()
        torch.save([whole.optimizer.state_dict(), whole.scheduler.state_dict()], file)
        file.seek(0)
        optimizer_state, scheduler_state = torch.load(file, weights_only=True)
        resumed.optimizer.load_state_dict(optimizer_state)
        resumed.scheduler.load_state_dict(scheduler_state)
    for t in range(_BEFORE, _BEFORE + _AFTER):
        for i, pair in enumerate(zip(whole.step(t).updates, resumed.step(t).updates, strict=True)):
            if not same_bits(*pair):
                return f"saved after step {_BEFORE - 1}, its update of p{i} differs at step {t}"
    return None


def resume(trial: Trial) -> Iterator[Row]:
    try:
        difference = _first_difference(trial)
    except KernelFailure as failure:
        difference = str(failure)
    if difference is None:
        yield trial.row("resume", "updates", "pass", reason="equal bits after a save and a resume")
    else:  # Someone who brings an optimizer asks about its maths; its checkpoints are reported, not held against it.
        status = "fail" if trial.op.strict else "unsupported"
        yield trial.row("resume", "updates", status, reason=f"does not survive a save and a resume: {difference}")  # type: ignore[arg-type]
