"""Other batches of a case's rows.

Rows are numbered without end. Past the case's own come copies of those, each with its floats scaled down by a factor of
its own, so that they round in other ways.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....budget.oracle import Oracle
from ....declare import Inputs
from ....declare.aliases import copied
from ....declare.calling import invoke
from ....declare.drawn import DrawnCall
from ....harness.conditions import calling_kernel
from ....harness.failure import KernelFailure
from ....row import Kind
from ..trial import FunctionTrial

_GOLDEN = 0.6180339887498949  # Its multiples spread evenly between two whole numbers.
_SAME_MATHS = 1e-7  # Two runs of a reference in fp64 differ by far less.


class Along(NamedTuple):
    """Where the rows lie in one tensor."""

    axis: int
    bounds: tuple[int, ...]  # Row i has the indices from bounds[i] up to bounds[i + 1].

    def lengths(self, rows: Sequence[int]) -> list[int]:
        own = [row % (len(self.bounds) - 1) for row in rows]
        return [self.bounds[row + 1] - self.bounds[row] for row in own]

    def of_batch(self, rows: Sequence[int]) -> "Along":
        """Where these rows lie in a batch that is made of them."""
        return Along(self.axis, (0, *torch.tensor(self.lengths(rows)).cumsum(0).tolist()))

    def take(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        """Copy these rows of x. The axes keep their order in memory."""
        starts = [self.bounds[row % (len(self.bounds) - 1)] for row in rows]
        parts = [torch.arange(start, start + length) for start, length in zip(starts, self.lengths(rows), strict=True)]
        order = sorted(range(x.ndim), key=x.stride().__getitem__, reverse=True)
        plain = x.view(torch.uint8) if x.itemsize == 1 else x  # torch cannot index every such dtype.
        taken = plain.permute(order).index_select(order.index(self.axis), torch.cat(parts).to(x.device)).contiguous()
        return taken.permute([order.index(axis) for axis in range(x.ndim)]).view(x.dtype)


@dataclasses.dataclass(frozen=True)
class Batching:
    """Which inputs and results hold a case's rows. A row is one index of an axis, or one of some packed sequences."""

    trial: FunctionTrial
    count: int  # of the case's own rows
    inputs: Mapping[str, Along]
    bounds: Mapping[str, Along]  # the inputs that hold the bounds of packed sequences
    results: Mapping[str, Along] = dataclasses.field(default_factory=dict)
    has_mask: bool = False  # Results that nobody reads were set to zero, at places that do not move with the rows.

    def __str__(self) -> str:
        if self.bounds:
            return f"the sequences of {', '.join(self.bounds)}"
        by_axis: dict[int, list[str]] = {}
        for path, along in self.inputs.items():
            by_axis.setdefault(along.axis, []).append(path)
        return " and ".join(f"axis {axis} of {', '.join(paths)}" for axis, paths in by_axis.items())

    @property
    def may_repeat_rows(self) -> bool:
        """Two copies of a row would write to the same place in a cache that all rows share."""
        return not any(slot.writable and path not in self.inputs for path, slot in self.trial.call.inputs.items())

    def batch(self, rows: Sequence[int]) -> Inputs:
        call = self.trial.call
        shared = {path: x for path, x in call.tensors.items() if path not in self.inputs}
        tensors = copied(shared) if not self.may_repeat_rows else shared
        factors = torch.tensor([1 - (row // self.count * _GOLDEN % 1) / 2 for row in rows])
        for path, along in self.inputs.items():
            x = tensors[path] = along.take(call.tensors[path], rows)
            if x.is_floating_point() and x.itemsize > 1:
                by_index = factors.repeat_interleave(torch.tensor(along.lengths(rows))).to(x.device)
                x.mul_(by_index.view(-1, *[1] * (x.ndim - 1 - along.axis)))
        for path, along in self.bounds.items():
            tensors[path] = call.tensors[path].new_tensor(along.of_batch(rows).bounds)
        return call.with_tensors(tensors)

    def of_kernel(self, rows: Sequence[int]) -> dict[str, Tensor]:
        """Call the kernel on these rows."""
        op, inputs = self.trial.op, self.batch(rows)
        with calling_kernel(self.trial), torch.no_grad():
            returned = self.trial.oracle.outputs.read(invoke(op.kernel, op.reference, inputs))
            results = {path: returned[path].clone() for path in self.results}
            for path, along in self.results.items():
                if (length := results[path].shape[along.axis]) != sum(along.lengths(rows)):
                    expected = f"expected {sum(along.lengths(rows))} along axis {along.axis}"
                    raise KernelFailure(Kind.MALFORMED, f"{expected}, got {length}", path)
        return results

    def oracle(self, rows: Sequence[int]) -> Oracle:
        """The reference on these rows. It raises if the reference does not take them."""
        trial, inputs = self.trial, self.batch(rows)
        case = dataclasses.replace(trial.case, draw=lambda draw: inputs, gradients=False, cotangents={})
        return Oracle(DrawnCall(trial.op, case, trial.device, trial.seed))

    def rows_of(self, results: Mapping[str, Tensor], rows: Sequence[int], wanted: Sequence[int]) -> dict[str, Tensor]:
        """Pick the wanted rows out of the results of a batch."""
        place_of = {row: place for place, row in enumerate(rows)}
        places = [place_of[row] for row in wanted]
        return {path: along.of_batch(rows).take(results[path], places) for path, along in self.results.items()}


def truths_differ(a: Tensor, b: Tensor) -> Tensor:
    """Mark the elements in which two results of the reference differ by more than its own rounding."""
    a, b = a.double().cpu(), b.double().cpu()
    largest = float(a.nan_to_num(0, 0, 0).abs().max()) if a.numel() else 0.0
    return ~torch.isclose(a, b, rtol=_SAME_MATHS, atol=_SAME_MATHS * largest * 1e-3, equal_nan=True)
