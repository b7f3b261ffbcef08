"""What a launcher may know of a tensor while it makes a plan: everything but its address and its values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch


@dataclass(slots=True, eq=False)
class Buffer:
    """Stands for the tensor that will be in `slot` when the plan runs. Its methods are those of a tensor."""

    plan: Any
    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0  # that tensor's address modulo 16
    offset: int = 0  # of a view, in bytes from that tensor's first element

    @classmethod
    def like(cls, x: torch.Tensor, plan: Any, slot: int) -> "Buffer":
        return cls(plan, slot, tuple(x.shape), x.stride(), x.dtype, x.device, x.data_ptr() % 16)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def mT(self) -> "Buffer":
        (*outer, rows, columns), (*steps, down, across) = self.shape, self.strides
        return replace(self, shape=(*outer, columns, rows), strides=(*steps, across, down))

    def __getitem__(self, index: Any) -> "Buffer":
        view = torch.empty_strided(self.shape, self.strides, device="meta")[index]
        offset = self.offset + int(view.storage_offset()) * self.dtype.itemsize
        return replace(self, shape=tuple(view.shape), strides=view.stride(), offset=offset)

    def within(self, x: torch.Tensor) -> torch.Tensor:
        """This view of the tensor that is in its slot."""
        if not self.offset and x.shape == self.shape and x.stride() == self.strides:
            return x
        return x.as_strided(self.shape, self.strides, x.storage_offset() + self.offset // self.dtype.itemsize)

    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else self.strides[axis]

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def data_ptr(self) -> int:
        """Enough of the address for Triton to specialise a kernel on."""
        return (self.misalignment + self.offset) % 16

    def new_empty(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> "Buffer":
        return self.plan.new(tuple(shape), dtype or self.dtype)


# A Tensor, or the Buffer that stands for it.
Array = Any
