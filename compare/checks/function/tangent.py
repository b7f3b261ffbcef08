"""A forward-mode derivative must be given or refused. torch gives a custom op that has none a tangent of zero."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...declare.calling import by_name, call
from ...harness.conditions import calling_kernel
from ...harness.failure import KernelFailure
from ...row import Kind, Row
from .trial import FunctionTrial


def tangent(trial: FunctionTrial) -> Iterator[Row]:
    """It has no budget, and sees only whether the first output moves with the inputs, as this case says it does."""
    op, name, draw = trial.op, trial.op.outputs[0], trial.draw("tangents")
    floats = {n: x.clone() for n, x in trial.tensors.items() if x.is_floating_point()}
    directions = {n: draw.normal(*x.shape, dtype=x.dtype) for n, x in floats.items()}

    def output(inputs: dict[str, Tensor]) -> Tensor:
        return by_name(op, call(op.kernel, op.reference, trial.inputs | inputs))[name]

    try:
        with calling_kernel(trial):
            moved = torch.func.jvp(output, (floats,), (directions,))[1]
    except KernelFailure:
        yield trial.row("tangent", name, "pass", reason="torch.func.jvp raises, so it gives no wrong tangent")
        return
    if moved.any():
        yield trial.row("tangent", name, "pass", reason="torch.func.jvp gives a tangent that is not zero")
    else:
        reason = "torch.func.jvp gives zeros: the kernel must give the tangent, or raise"
        yield trial.row("tangent", name, "fail", kind=Kind.BROKEN_PROPERTY, reason=reason)
