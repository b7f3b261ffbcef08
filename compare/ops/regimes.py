"""What the spaces of several ops have in common."""

import itertools
import random

import torch
from torch import Tensor

_HALF_TILES = (32, 5, 32, 96, 16, 48)  # For tiles of 64 and of 32. The 5 takes the rest off the tiles' edges.
_SPARE = 16  # A buffer's length is a multiple of this, so that its rows stay aligned.


def bounds(tokens: int, sequences: int) -> Tensor:
    """The `cu_seqlens` of a pack. The cuts are the same at every seed, since the reference is compiled for them."""
    generator = random.Random(f"{tokens} {sequences}")
    cuts = sorted(generator.randint(0, tokens) for _ in range(sequences - 1))
    return torch.tensor(list(itertools.chain([0], cuts, [tokens])))


def extreme(regime: str, dtype: torch.dtype) -> float:
    """A factor that takes values near an end of the dtype's range, and leaves room for their cubes."""
    exponent = 7 if dtype is torch.float16 else 36
    return {"huge": 2.0**exponent, "small": 2.0**-exponent}.get(regime, 1.0)


def with_special_rows(x: Tensor, regime: str, axis: int) -> Tensor:
    """Make some of the rows of x along that axis exact zeros, tiny, or outliers, and return x."""
    rows = x.movedim(axis, 0)
    if regime == "zero-rows":
        rows[1::5] = 0
    elif regime == "tiny-rows":
        rows[::3] *= 2e-4
    elif regime == "outliers":  # The first is what a row past the end would read by mistake.
        rows[::29] *= 30
    return x


def largest(dtype: torch.dtype, in_fp32: int, in_fp16: int) -> float:
    """Two to one of these powers. bf16 has the range of fp32."""
    return 2.0 ** (in_fp16 if dtype is torch.float16 else in_fp32)


def half_tile_bounds(tokens: int) -> Tensor:
    """The `cu_seqlens` of sequences that fill half a tile, or one and a half, on and off a tile's edge."""
    cuts = [cut for cut in itertools.accumulate(_HALF_TILES) if cut < tokens]
    return torch.tensor([0, *cuts, tokens])


def with_spare_room(x: Tensor, *axes: int) -> Tensor:
    """A copy of x at the start of a buffer that is longer along these axes, as a cache or a padded vocabulary is."""
    shape = list(x.shape)
    for axis in axes:
        shape[axis] = (shape[axis] // _SPARE + 1) * _SPARE
    return x.new_zeros(shape)[tuple(map(slice, x.shape))].copy_(x)
