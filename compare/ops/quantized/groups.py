"""What the quantisers have in common: values in groups along the last axis."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...declare import Draw
from ...declare.fp4 import as_bytes
from ..naming import FP16, FP32
from ..regimes import largest, with_spare_room

REGIMES = ("usual", "ties", "zero-groups", "zeros", "negative", "wide-range", "tiny", "small", "largest", "spare-room")
ROWS = (5, 1, 33, 2, 15, 16, 17, 127, 128, 129)
AXES = {"x": ("token", "channel"), "q": ("token", "channel"), "scales": ("token", "group")}
_ELEMENTS_AT_ONCE = 2**26
Quantizer = Callable[..., tuple[Tensor, Tensor]]


def in_groups(x: Tensor, group_size: int) -> Tensor:
    """Split the last axis into [groups, group_size]. Zeros fill the last group."""
    return F.pad(x, (0, -x.shape[-1] % group_size)).unflatten(-1, (-1, group_size))


def joined(groups: Tensor, width: int) -> Tensor:
    """Undo `in_groups`."""
    return groups.flatten(-2)[..., :width].contiguous()


def a_few_rows_at_a_time(quantize: Quantizer) -> Quantizer:
    """The fp32 copies of a case past 2^31 would not fit."""

    @functools.wraps(quantize)
    def in_pieces(x: Tensor, *others: object) -> tuple[Tensor, Tensor]:
        if x.numel() <= _ELEMENTS_AT_ONCE:
            return quantize(x, *others)
        pieces = (quantize(rows, *others) for rows in x.chunk(x.numel() // _ELEMENTS_AT_ONCE))
        q, scales = zip(*pieces, strict=True)
        return torch.cat([as_bytes(piece) for piece in q]), torch.cat(scales)

    return in_pieces


def picked(draw: Draw, values: Sequence[float], *shape: int) -> Tensor:
    """Draw a tensor of these values in fp32, each with either sign."""
    signed = torch.tensor([*values, *(-x for x in values)], dtype=FP32, device=draw.device)
    return signed[draw.integers(*shape, high=len(signed))]


def powers_of_two(draw: Draw, *shape: int, low: int, high: int) -> Tensor:
    return torch.exp2(draw.integers(*shape, low=low, high=high + 1).float())


def with_largest(draw: Draw, groups: Tensor, value: Tensor | float) -> Tensor:
    """Put this value at some place in each group."""
    places = draw.integers(*groups.shape[:-1], 1, high=groups.shape[-1])
    return torch.where(torch.arange(groups.shape[-1], device=draw.device) == places, value, groups)


def group_values(draw: Draw, rows: int, width: int, group_size: int, regime: str) -> Tensor:
    """Draw [rows, width] in any regime that does not depend on the format. Neighbouring groups differ in size."""
    shape = rows, -(-width // group_size), group_size
    x = draw.normal(*shape, dtype=FP32) * powers_of_two(draw, *shape[:2], 1, low=-3, high=3)
    if regime == "zero-groups":
        x.flatten(0, 1)[::3] = 0
    elif regime == "zeros":  # Beside larger scales, a wrong one for a group of zeros would not show.
        x.zero_()
    elif regime == "negative":
        x = -x.abs()
    elif regime == "wide-range":  # Many values are subnormal once they are scaled, or become zero.
        x *= powers_of_two(draw, *shape, low=-18, high=0)
    elif regime == "tiny":
        x *= 2.0**-17
    elif regime == "small":  # The groups lie on either side of 1e-10. In fp16 they are the least that it holds.
        x *= 2.0 ** (-23 if draw.dtype is FP16 else -35)
    elif regime == "largest":
        limit = torch.finfo(draw.dtype).max
        x = (x * largest(draw.dtype, 108, 12)).clamp(-limit, limit)
    x = joined(x, width).to(draw.dtype)
    return with_spare_room(x, 0, 1) if regime == "spare-room" else x
