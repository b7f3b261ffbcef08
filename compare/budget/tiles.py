"""Tiles of a tensor with named axes, and sums over them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..result import finite

_EXTENTS = {"token": 16, "head": 1}  # Otherwise 1, and up to 128 along the last axis.
_FEWEST_ELEMENTS = 32
_MAP_CELLS = 48


class Tiling:
    def __init__(
        self, shape: Sequence[int], axes: Sequence[str] | None, extents: Mapping[str, int], pooled: bool = False
    ) -> None:
        """With `pooled`, a tile has 16 rows unless an axis says otherwise: one row's error can be one random number."""
        self.shape = tuple(shape)
        self.axes = tuple(axes) if axes and len(axes) == len(shape) else tuple(f"axis{i}" for i in range(len(shape)))
        if pooled and len(shape) > 1 and not {"token", *extents} & set(self.axes[:-1]):
            extents = {max(self.axes[:-1], key=lambda axis: self.shape[self.axes.index(axis)]): 16, **extents}
        wanted = [{**_EXTENTS, **extents}.get(a, 128 if a == self.axes[-1] else 1) for a in self.axes]
        self.extents = [max(1, min(n, extent)) for n, extent in zip(shape, wanted, strict=True)]
        while math.prod(self.extents) < _FEWEST_ELEMENTS and math.prod(self.grid) > 1:
            longest = self.grid.index(max(self.grid))
            self.extents[longest] = min(self.shape[longest], 2 * self.extents[longest])

    @property
    def grid(self) -> list[int]:
        return [-(-n // extent) for n, extent in zip(self.shape, self.extents, strict=True)]

    def sums(self, x: Tensor) -> Tensor:
        """The sum in each tile of x [..., *shape]."""
        for i in range(-1, -len(self.shape) - 1, -1):
            x = _blocks(x, i, self.extents[i], 0).sum(i)
        return x

    def sizes(self, device: torch.device) -> Tensor:
        count = torch.ones((), dtype=torch.float64, device=device)
        for n, extent in zip(self.shape, self.extents, strict=True):
            count = count[..., None] * (n - torch.arange(0, n, extent, device=device)).clamp(max=extent)
        return count

    def coordinates(self, flat_tile: int, origin: Mapping[str, int]) -> dict[str, list[int]]:
        """A tile's first and last index along each axis."""
        where = {}
        for axis, n, extent, count in reversed(list(zip(self.axes, self.shape, self.extents, self.grid, strict=True))):
            flat_tile, i = divmod(flat_tile, count)
            where[axis] = [origin.get(axis, 0) + j for j in (i * extent, min(n, (i + 1) * extent) - 1)]
        return dict(reversed(where.items()))

    def per_index(self, tiles: Tensor, leading: int) -> Tensor:
        """The largest value among the tiles that hold each index of the leading axes."""
        x = tiles.reshape(*self.grid[:leading], -1).amax(-1)
        for i in range(leading):
            x = x.repeat_interleave(self.extents[i], i).narrow(i, 0, self.shape[i])
        return x

    def coarse_map(self, tiles: Tensor) -> dict[str, Any] | None:
        """The largest values over the two axes that have the most tiles, pooled to a size that a page can show."""
        if len(self.shape) < 2:
            return None
        shown = sorted(sorted(range(len(self.shape)), key=lambda i: (-self.grid[i], self.axes[i] not in _EXTENTS))[:2])
        x = tiles.movedim(shown, (0, 1)).reshape(*(self.grid[i] for i in shown), -1).amax(-1)
        pooled = [-(-n // _MAP_CELLS) for n in x.shape]
        x = _blocks(_blocks(x, -1, pooled[1], 0).amax(-1), -2, pooled[0], 0).amax(-2)
        return {
            "axes": [self.axes[i] for i in shown],
            "extents": [self.extents[i] * n for i, n in zip(shown, pooled, strict=True)],
            "values": [[finite(round(value, 2)) for value in row] for row in x.tolist()],
        }


def _blocks(x: Tensor, axis: int, extent: int, fill: float) -> Tensor:
    """Split a negative axis into [blocks, extent]; the extent then has that axis's index."""
    if short := -x.shape[axis] % extent:
        x = torch.nn.functional.pad(x, (0, 0) * (-axis - 1) + (0, short), value=fill)
    return x.unflatten(axis, (x.shape[axis] // extent, extent))
