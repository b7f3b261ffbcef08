"""The same values under other strides must give the same result."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ...harness.failure import KernelFailure
from ...harness.poison import Guarded
from ...row import Row
from .trial import FunctionTrial


def _sliced(x: Tensor) -> Tensor:
    """As a slice of a tensor whose last axis is wider: rows have gaps and lose their alignment."""
    return x.new_zeros((*x.shape[:-1], x.shape[-1] + 3))[..., 1:-2].copy_(x)


def _transposed(x: Tensor) -> Tensor:
    """With its axes in reverse order in memory, and every second element unused."""
    return x.new_zeros((*x.shape[::-1], 2))[..., 0].permute(*range(x.ndim - 1, -1, -1)).copy_(x)


def layout(trial: FunctionTrial) -> Iterator[Row]:
    for name, lay_out in (("sliced", _sliced), ("transposed", _transposed)):

        def moved(x: Any, lay_out: Any = lay_out) -> Any:
            return Guarded(lay_out(x)).tensor if isinstance(x, Tensor) and x.ndim else x

        inputs = {key: x if key in trial.op.static else moved(x) for key, x in trial.inputs.items()}
        try:
            run = trial.run(inputs, {key: moved(x) for key, x in trial.oracle.cotangents.items()})
        except KernelFailure as failure:
            yield trial.failure_row("layout", failure, name)
        else:
            yield trial.worst_row("layout", run, failed=f"with {name} inputs and cotangents", tensor=name)
