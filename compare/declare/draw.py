"""Seeded inputs."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from .fp4 import FP4, to_fp4


class Draw:
    """A source of seeded random tensors, which a case's function is given. The global generators are not touched.

    Its attributes `dtype` and `device` are the case's. `ranks` is how many ranks the case runs on, for a size that must
    be a multiple of that.

    Args:
        seed: With the label, it decides every value.
        label: Draws with different labels are independent.
        dtype: That of the floats, unless a call names another.
        device: Where the tensors are put.
        large: Whether to draw on that device too, which is faster and gives other values.

    Example:
        >>> draw = compare.Draw(0, "example", torch.bfloat16, "cpu")
        >>> draw.normal(4, 64, mean=1).shape
        torch.Size([4, 64])
    """

    ranks = 1

    def __init__(self, seed: int, label: str, dtype: torch.dtype, device: str, large: bool = False) -> None:
        self.dtype, self.device = dtype, device
        # Small inputs are drawn on the host, so that a case that fails on a GPU has the same values on a laptop.
        self._source = device if large else "cpu"
        self._generator = torch.Generator(self._source).manual_seed(zlib.crc32(f"{seed} {label}".encode()))

    def _empty(self, shape: Sequence[int], dtype: torch.dtype | None) -> Tensor:
        dtype = dtype or self.dtype or torch.get_default_dtype()
        drawable = torch.float32 if dtype.is_floating_point and dtype.itemsize == 1 else dtype  # torch draws no fp8.
        shape = (*shape[:-1], 2 * shape[-1]) if dtype is FP4 else shape  # Each of its elements holds two values.
        return torch.empty(tuple(shape), dtype=drawable, device=self._source)

    def _rounded(self, drawn: Tensor, dtype: torch.dtype | None) -> Tensor:
        dtype = dtype or self.dtype
        return to_fp4(drawn.to(self.device)) if dtype is FP4 else drawn.to(self.device, dtype)

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor of this shape from a normal distribution."""
        drawn = self._empty(shape, dtype).normal_(mean, std, generator=self._generator)
        return self._rounded(drawn, dtype)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor of this shape with values between `low` and `high`."""
        drawn = self._empty(shape, dtype).uniform_(low, high, generator=self._generator)
        return self._rounded(drawn, dtype)

    def integers(self, *shape: int, low: int = 0, high: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """A tensor of this shape with whole numbers from `low` to below `high`."""
        return self._empty(shape, dtype).random_(low, high, generator=self._generator).to(self.device)
