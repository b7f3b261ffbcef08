"""Where two calls' results differ in their bits."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Difference(NamedTuple):
    path: str
    where: Tensor  # True at each element that differs
    largest: float | None

    def __str__(self) -> str:
        text = f"{int(self.where.count_nonzero())} of its {self.where.numel()} elements differ"
        return text if self.largest is None else f"{text}, by up to {self.largest:.1e}"

    def first_along(self, axis: int) -> int:
        return int(self.where.nonzero()[:, axis].min())


def first_difference(a: Mapping[str, Tensor], b: Mapping[str, Tensor], skips_zeros: bool = False) -> Difference | None:
    """Find the first result that differs. A NaN's payload does not count, and the sign of a zero does."""
    for path, x in a.items():
        y = b[path]
        if x.dtype != y.dtype or x.shape != y.shape:
            return Difference(path, torch.ones_like(x, dtype=torch.bool), None)
        where = (_as_bytes(x) != _as_bytes(y)).any(-1)
        if not where.any():
            continue
        if x.dtype is torch.float4_e2m1fn_x2:  # torch cannot compute with it.
            return Difference(path, where, None)
        x, y = x.double(), y.double()
        where &= ~(x.isnan() & y.isnan())
        if skips_zeros:
            where &= (x != 0) & (y != 0)
        if where.any():
            gaps = (x - y)[where].abs()
            return Difference(path, where, float(gaps.max()) if gaps.isfinite().all() else None)
    return None


def _as_bytes(x: Tensor) -> Tensor:
    return x.reshape(-1).contiguous().view(torch.uint8).view(*x.shape, x.itemsize)
