"""What a launcher may know of a tensor while it makes a plan: everything but its address and its values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .lengths import is_multiple

# An int, or the Length that stands for it.
Size = Any


@dataclass(slots=True, eq=False)
class Buffer:
    """Stands for the tensor that will be in `slot` when the plan runs. Its methods are those of a tensor."""

    plan: Any
    slot: int
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0  # that tensor's address modulo 16
    offset: Size = 0  # of a view, in bytes from that tensor's first element

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def mT(self) -> "Buffer":
        (*outer, rows, columns), (*steps, down, across) = self.shape, self.strides
        return replace(self, shape=(*outer, columns, rows), strides=(*steps, across, down))

    def __getitem__(self, index: Any) -> "Buffer":
        """Return a view. Each part of the index is an integer, None, or a slice within its axis that has no step."""
        axes, kept, skipped = list(zip(self.shape, self.strides, strict=True)), [], 0
        for part in index if isinstance(index, tuple) else (index,):
            if part is None:
                kept.append((1, math.prod(axes[0]) if axes else 1))
                continue
            size, stride = axes.pop(0)
            if isinstance(part, slice):
                start, stop = part.start or 0, size if part.stop is None else part.stop
                if part.step is not None or not 0 <= start <= stop <= size:
                    raise IndexError(f"expected a slice with no step within 0..{size}, got {part}")
                kept.append((stop - start, stride))
            elif -size <= part < size:
                start = part + size if part < 0 else part
            else:
                raise IndexError(f"expected an index below {size}, got {part}")
            skipped += start * stride
        shape, strides = (tuple(axis[i] for axis in kept + axes) for i in range(2))
        return replace(self, shape=shape, strides=strides, offset=self.offset + skipped * self.dtype.itemsize)

    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else self.strides[axis]

    def numel(self) -> Size:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def data_ptr(self) -> int:
        """Return enough of the address for Triton to specialise a kernel on: 0 if it is a multiple of 16."""
        return 0 if is_multiple(self.misalignment + self.offset, 16) else self.dtype.itemsize

    def new_empty(self, shape: Sequence[Size], dtype: torch.dtype | None = None) -> "Buffer":
        return self.plan.new(tuple(shape), dtype or self.dtype)


# A Tensor, or the Buffer that stands for it.
Array = Any
