"""Decays between the tokens of a chunk, as matmuls that are safe for any gate.

The score of tokens i > j needs exp(G_i - G_j) in every channel. Splitting that into exp(G_i) exp(-G_j) overflows under
strong decay. So halve the chunk again and again: at the level where i and j part, i lies in the upper half of a block
and j in the lower half, and the decay splits at the block's middle into two factors that are both at most 1. One
matmul then serves all pairs of a level, and log2(C) levels serve the chunk.

Each exponent is summed directly from the gates in its span, by a product with a 0/1 matrix, never as a difference of
running sums. Nothing cancels, and the transposed matrix gives the gate's gradient without cancellation too.
"""

import triton
import triton.language as tl

from ..tile_math import dot

# The gates enter the tensor cores as fp16. They are scaled to use its range, and cut off where exp is zero in fp32.
_UNIT = tl.constexpr(256.0)
_LOG2_E = tl.constexpr(1.4426950408889634)
_FLOOR = tl.constexpr(-170.0)


@triton.jit
def parts_at(i: tl.tensor, j: tl.tensor, level: tl.tensor):
    """Whether tokens i and j lie in the two halves of one block of 2^(level+1)."""
    return ((i ^ j) >> level) == 1


@triton.jit
def to_middle(i: tl.tensor, t: tl.tensor, level: tl.tensor):
    """Whether the gate of token t acts between token i and the middle of i's block of 2^(level+1)."""
    upper = ((i >> level) & 1) == 1
    return (((i ^ t) >> level) == 0) & (upper == (t <= i))


@triton.jit
def split_gate(g: tl.tensor):
    """g [C, channels] as two fp16 tiles whose sum keeps 22 bits."""
    scaled = tl.where(g < _FLOOR, _FLOOR, g) * (_LOG2_E * _UNIT)  # tl.maximum would swallow a NaN.
    high = scaled.to(tl.float16)
    return high, (scaled - high.to(tl.float32)).to(tl.float16)


@triton.jit
def decay_over(span: tl.tensor, high: tl.tensor, low: tl.tensor, DTYPE: tl.constexpr):
    """exp of the sum of the gates that each row of span [C, C] selects."""
    ones = tl.where(span, 1.0, 0.0).to(tl.float16)
    exponent = tl.dot(ones, high)
    if DTYPE != tl.bfloat16:  # The high part alone errs by 2^-11 of the exponent, which bf16 cannot see.
        exponent = tl.dot(ones, low, exponent)
    return tl.exp2(exponent * (1.0 / _UNIT))


@triton.jit
def add_to_gates(span_t: tl.tensor, d_exponent: tl.tensor, dg: tl.tensor, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    """The adjoint of the sum in `decay_over`: dg + span^T @ d_exponent."""
    ones = tl.where(span_t, 1.0, 0.0)
    if DTYPE == tl.bfloat16:
        dg = tl.dot(ones.to(DTYPE), d_exponent.to(DTYPE), dg)
    elif DTYPE == tl.float16:  # Under strong decay these terms are below fp16's range; tf32 has its precision.
        dg = dot(ones, d_exponent, dg, "tf32")
    else:
        dg = dot(ones, d_exponent, dg, PRECISION)
    return dg
