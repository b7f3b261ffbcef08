"""The sizes and the kinds of value that the spaces of several ready ops have."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...declare import Draw, Inputs, Space
from ...declare.case import Choice
from ..naming import FP32
from ..regimes import extreme, largest, with_spare_room, with_special_rows

OFF_OR_ON = (False, True)
ROWS = (21, 1, 33, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 257)
WIDTHS = (96, 300, 129, 2, 31, 32, 33, 64, 127, 128, 1023, 1024, 1025, 4097, 8200)
HEADS = (64, 40, 32, 8, 16, 80, 96, 128, 256)
VALUES = ("usual", "zero-rows", "tiny-rows", "outliers", "huge", "small")
# These go as far as fp32 can hold, past any constant that stands in for infinity. That leaves no room for a backward.
EXTREMES = ("lowest", "highest", "largest")


def no_backward_at_extremes(choice: Choice) -> dict[str, object]:
    """The `fields` of a space that has such regimes."""
    return {"gradients": choice["regime"] not in EXTREMES}


def values(draw: Draw, regime: str, *shape: int, axis: int = 0) -> Tensor:
    """A tensor with the regime's kind of values. Its rows lie along `axis`."""
    x = draw.normal(*shape, mean=8.0 if regime == "offset" else 0.0)
    x = with_special_rows(x, regime, axis) * extreme(regime, draw.dtype)
    return with_spare_room(x, axis, -1) if regime == "spare-room" else x


def unusual(choice: Choice, **usual: object) -> Inputs:
    """Those of the named options that do not have their usual value."""
    return {name: choice[name] for name, x in usual.items() if choice[name] != x}


def shuffled(draw: Draw, count: int) -> Tensor:
    """The numbers below `count` in a random order, on the host."""
    return draw.uniform(count, dtype=FP32).cpu().argsort()


def usual_but(space: Space, **changes: object) -> Callable[[Draw], Inputs]:
    """The function that draws a listed case: the space's usual one, with some other values."""
    choice = {name: x for name, x in space.usual.items() if name not in ("calls", "dtype")} | changes
    return lambda draw: space.draw(draw, **choice)


def _with_extreme_scores(query: Tensor, key: Tensor, regime: str) -> None:
    """The first channel gives every score. Each is a power of two, so that scaling it rounds nothing.

    Each query has one clear winner among the keys that it sees: the first, or from two thirds on, a later one.
    """
    others, first, later = (-4, -2, -1) if regime == "lowest" else (1, 2, 4)
    query.zero_()[..., 0] = largest(query.dtype, 62, 7)
    if key.shape[2]:
        key[..., 0], key[:, :, 0, 0], key[:, :, 2 * key.shape[2] // 3, 0] = others, first, later
    key[..., 0] *= largest(key.dtype, 62, 6)


def queries_and_keys(draw: Draw, regime: str, queries: tuple[int, ...], keys: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Tensors [B, H, T, D] of these two shapes, which give the regime's kind of scores."""
    sharp = 6.0 if regime == "sharp" else 1.0
    query, key = draw.normal(*queries, std=sharp), draw.normal(*keys, std=sharp)
    if regime == "repeated-keys":
        key = key[:, :, :1] + 0.02 * key
    elif regime == "all-scores-low":  # A running maximum that starts at 0 underflows.
        query, key = query / 4 + 4, key / 4 - 4
    elif regime == "zero-rows":
        query, key = (with_special_rows(x, regime, 2) for x in (query, key))
    elif regime in EXTREMES:
        _with_extreme_scores(query, key, regime)
    elif regime == "spare-room":
        key = with_spare_room(key, 2)
    return query, key


def side_by_side(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Copies of tensors [tokens, ...] that are slices of one, as a fused projection leaves them."""
    rows = [x.flatten(1) for x in tensors]
    parts = torch.cat(rows, 1).split([x.shape[1] for x in rows], 1)
    return tuple(part.view(x.shape) for part, x in zip(parts, tensors, strict=True))
