"""A forward-mode derivative must be given or refused. torch gives a custom op that has none a tangent of zero."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...declare.calling import invoke
from ...harness.conditions import calling_kernel
from ...harness.failure import KernelFailure
from ...row import Kind, Row
from .trial import FunctionTrial


def tangent(trial: FunctionTrial) -> Iterator[Row]:
    """It has no budget, and sees only whether the first output moves with the inputs, as this case says it does."""
    op, expected, draw = trial.op, trial.oracle.outputs, trial.draw("tangents")
    first = next(iter(expected.slots))
    floats = {path: x.clone() for path, x in trial.call.tensors.items() if x.is_floating_point()}
    directions = {path: draw.normal(*x.shape, dtype=x.dtype) for path, x in floats.items()}

    def first_output(tensors: dict[str, Tensor]) -> Tensor:
        return expected.read(invoke(op.kernel, op.reference, trial.call.with_tensors(tensors)))[first]

    try:
        with calling_kernel(trial):
            moved = torch.func.jvp(first_output, (floats,), (directions,))[1]
    except KernelFailure:
        yield trial.row("tangent", first, "pass", reason="torch.func.jvp raises, so it gives no wrong tangent")
        return
    if moved.any():
        yield trial.row("tangent", first, "pass", reason="torch.func.jvp gives a tangent that is not zero")
    else:
        reason = "torch.func.jvp gives zeros: the kernel must give the tangent, or raise"
        yield trial.row("tangent", first, "fail", kind=Kind.BROKEN_PROPERTY, reason=reason)
