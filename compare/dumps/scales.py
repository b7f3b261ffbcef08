"""Quantised tensors, whose values mean nothing without their scales."""

import math

import torch
from torch import Tensor

from ..errors import BadInput

# A scale under its tensor's name and one of these is known to be a factor, and not a divisor.
SCALE_SUFFIXES = ("_scale_inv", "_descale", "_dequant_scale", ".weight_scale_inv", "_weight_scale_inv")
_BLOCK = 128  # DeepSeek's, which may leave a shorter block at the end


def dequantised(name: str, x: Tensor, scale: Tensor) -> Tensor:
    """Give x in fp32, times one scale for the whole, for each row, or for each block."""
    mismatch = BadInput(f"{name}: scales of shape {list(scale.shape)} do not tile its shape {list(x.shape)}")
    if scale.ndim > x.ndim or not scale.is_floating_point():
        raise mismatch
    if scale.numel() > 1 and scale.ndim < x.ndim and scale.shape != x.shape[: scale.ndim]:
        raise mismatch
    scale = scale.float().reshape(*scale.shape, *[1] * (x.ndim - scale.ndim))
    for axis, (n, blocks) in enumerate(zip(x.shape, scale.shape, strict=True)):
        if blocks in (1, n):
            continue
        if math.ceil(n / _BLOCK) != blocks and (not blocks or n % blocks):
            raise mismatch
        size = _BLOCK if math.ceil(n / _BLOCK) == blocks else n // blocks
        scale = scale.index_select(axis, torch.arange(n) // size)
    return x.float().mul_(scale)
