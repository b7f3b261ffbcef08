"""The same values under other strides must give the same result."""

from collections.abc import Iterator

from torch import Tensor

from ...declare.aliases import laid_out
from ...harness.failure import KernelFailure
from ...harness.poison import between_bands
from ...row import Row
from .trial import FunctionTrial


def _sliced(x: Tensor) -> Tensor:
    """A copy that is a slice of a tensor whose last axis is wider. Its rows have gaps and lose their alignment."""
    if not x.ndim:
        return x
    return x.new_zeros((*x.shape[:-1], x.shape[-1] + 3))[..., 1:-2].copy_(x)


def _transposed(x: Tensor) -> Tensor:
    """A copy whose axes lie in reverse order in memory, with every second element unused."""
    if not x.ndim:
        return x
    return x.new_zeros((*x.shape[::-1], 2))[..., 0].permute(*range(x.ndim - 1, -1, -1)).copy_(x)


def layout(trial: FunctionTrial) -> Iterator[Row]:
    call = trial.call
    static = call.paths_under(trial.op.static)
    tensors = {path: x for path, x in call.tensors.items() if path not in static}
    for name, lay_out in (("sliced", _sliced), ("transposed", _transposed)):
        inputs = call.with_tensors(between_bands(laid_out(tensors, lay_out)))
        try:
            run = trial.run(inputs, between_bands(laid_out(trial.oracle.cotangents, lay_out)))
        except KernelFailure as failure:
            yield trial.failure_row("layout", failure, name)
        else:
            yield trial.worst_row("layout", run, failed=f"with {name} inputs and cotangents", tensor=name)
