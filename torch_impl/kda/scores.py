"""The two score matrices of a chunk, and their backward, for one slice of the channels. spans.py has the method."""

import triton
import triton.language as tl

from ..tile_math import dot, rounded
from .spans import around_middle, columns, other_half, side, to_middle


@triton.jit
def add_scores(
    both: tl.tensor,
    Akk: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    gates: tl.tuple,
    halvings: tl.tensor,
    i: tl.tensor,
    C: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Add what the channels of q and k [C, channels] give.

    `both` has Aqk up to its diagonal. Above that it has the part of Akk that is missing from `Akk`, transposed.
    """
    for step in range(halvings):
        half = C >> tl.cast(step + 1, tl.int32)
        decay = to_middle(i, 2 * half, gates, C, DTYPE)
        # Only the queries of an upper half are needed, so the keys of a lower one take the other rows.
        mixed, k_mid = (tl.where((i & half) != 0, q, k) * decay).to(DTYPE), (k * decay).to(DTYPE)
        both += other_half(i, half, C) * dot(mixed, tl.trans(k_mid), None, PRECISION)

    size, j = C >> halvings, tl.arange(0, C)[None, :]
    if size == 1:
        both += tl.where(j == i, tl.sum(q.to(tl.float32) * k.to(tl.float32), 1)[:, None], 0.0)
    else:
        decay, growth = around_middle(i, size, gates, C, DTYPE, PRECISION)
        k_columns, pairs = tl.trans((k * growth).to(DTYPE)), (j >= (i & -size)) & (j <= i)
        both += tl.where(pairs, dot((q * decay).to(DTYPE), k_columns, None, PRECISION), 0.0)
        Akk += tl.where(pairs, dot((k * decay).to(DTYPE), k_columns, None, PRECISION), 0.0)
    return both, Akk


@triton.jit
def scores_backward(
    dq: tl.tensor,
    dk: tl.tensor,
    dG: tl.tensor,
    dAqk: tl.tensor,
    dAkk: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    gates: tl.tuple,
    halvings: tl.tensor,
    i: tl.tensor,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Add what the scores below the diagonal pass back to q, k and G. dAqk and dAkk come mirrored about the diagonal.

    A pair adds one product to dG at its later token and takes it off at its earlier one, and the two must cancel in the
    running sum that gives dg. So both are formed from the rounded operands that the tensor cores saw.
    """
    DTYPE: tl.constexpr = dAqk.dtype
    for step in range(halvings):
        half = C >> tl.cast(step + 1, tl.int32)
        upper = (i & half) != 0
        decay = to_middle(i, 2 * half, gates, C, DTYPE)
        # Aqk pairs the queries of an upper half with the keys of a lower one, so one tile holds both.
        mixed, k_mid = rounded(tl.where(upper, q, k) * decay, DTYPE, PRECISION), rounded(k * decay, DTYPE, PRECISION)
        pairs = other_half(i, half, C).to(DTYPE)
        d_mixed = dot(pairs * dAqk, mixed.to(DTYPE), None, PRECISION)
        dk_mid = dot(pairs * dAkk, k_mid.to(DTYPE), None, PRECISION)
        dG += side(i, half) * (d_mixed * mixed + dk_mid * k_mid)
        dq = tl.where(upper, dq + d_mixed * decay, dq)
        dk += tl.where(upper, dk_mid, dk_mid + d_mixed) * decay

    size = C >> halvings
    decay, growth = around_middle(i, size, gates, C, DTYPE, PRECISION)
    q_rows, k_rows = rounded(q * decay, DTYPE, PRECISION), rounded(k * decay, DTYPE, PRECISION)
    k_columns = rounded(k * growth, DTYPE, PRECISION)
    earlier = columns(i & -size, i & (size - 1), C).to(DTYPE)
    dq_rows = dot(earlier * dAqk, k_columns.to(DTYPE), None, PRECISION)
    dk_rows = dot(earlier * dAkk, k_columns.to(DTYPE), None, PRECISION)
    dq += dq_rows * decay
    dk += dk_rows * decay
    dG += dq_rows * q_rows + dk_rows * k_rows
    later = columns(i + 1, ~i & (size - 1), C).to(DTYPE)
    dk_columns = dot(later * dAqk, q_rows.to(DTYPE), None, PRECISION)
    dk_columns = dot(later * dAkk, k_rows.to(DTYPE), dk_columns, PRECISION)
    return dq, dk + dk_columns * growth, dG - dk_columns * k_columns
