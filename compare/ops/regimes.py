"""What the spaces of several ops have in common."""

import itertools
import random

import torch
from torch import Tensor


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
