"""fp4 (e2m1) in torch: two values in each byte along the last axis, of which the low four bits hold the first.

torch can only move such a tensor. So the judge holds it as bytes, and compares **steps**: a value's place among
`SIZES`, with its sign. Both zeros have the step 0.
"""

import itertools

import torch
from torch import Tensor

FP4 = torch.float4_e2m1fn_x2
SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
MIDPOINTS = tuple((low + high) / 2 for low, high in itertools.pairwise(SIZES))
SIGN_BIT = 8


def as_bytes(x: Tensor) -> Tensor:
    """Return an fp4 tensor's own memory as uint8, and any other tensor as it is."""
    return x.view(torch.uint8) if x.dtype is FP4 else x


def steps_of(packed: Tensor) -> Tensor:
    """Return the steps of fp4 or uint8 as int8. Their last axis is twice as long."""
    pairs = packed.view(torch.uint8)
    nibbles = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).view(torch.int8)
    return torch.where(nibbles < SIGN_BIT, nibbles, SIGN_BIT - nibbles)


def to_fp4(x: Tensor) -> Tensor:
    """Round to nearest, with ties to even and saturation, and pack. The last axis must be even, and is halved."""
    sizes, nibbles = x.abs(), x.signbit().to(torch.uint8) * SIGN_BIT
    for step, midpoint in enumerate(MIDPOINTS):
        nibbles += sizes >= midpoint if step % 2 else sizes > midpoint
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).view(FP4)
