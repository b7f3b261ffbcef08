"""Blocks in fp16 that have the range of fp32, for fp16 inputs. They halve the traffic and the products of tf32.

A **unit** is the power of two by which stored numbers are to be multiplied. It brings the largest of them, or a bound
on it, to between 2^14 and 2^15. In each chunk:

- q_in, k_out, Aqk, W and the inverse have one unit each, which prepare.cu finds. U stays in fp32.
- The state, D and their gradients have one for each channel of V.
"""

import triton
import triton.language as tl

from ..tile_math import dot, power_of_two

BLOCKS_WITH_UNITS = tl.constexpr(5)
# dR sums 64 products of two numbers below 2^15. Its unit is theirs times this, which takes it back below 2^15.
DR_UNITS = tl.constexpr(2.0**21)


@triton.jit
def block_units(units: tl.tensor, i_block: tl.tensor, exists: tl.tensor):
    """The units of q_in, k_out, Aqk and W, in the order of hopper/prepare.cuh. Other dtypes have none."""
    found = (1.0, 1.0, 1.0, 1.0)
    if units is not None:
        p = units + i_block * BLOCKS_WITH_UNITS
        found = (tl.load(p, exists), tl.load(p + 1, exists), tl.load(p + 2, exists), tl.load(p + 3, exists))
    return found


@triton.jit
def inverse_unit(units: tl.tensor, i_block: tl.tensor):
    return tl.load(units + i_block * BLOCKS_WITH_UNITS + 4)


@triton.jit
def in_units(x: tl.tensor, DTYPE: tl.constexpr):
    """x [V, ...] in the units that bring each row's largest entry to 2^14, and those units. Other dtypes need none."""
    unit = tl.full([x.shape[0]], 1.0, tl.float32)
    if DTYPE == tl.float16:
        exponent = tl.max(tl.abs(x), 1).to(tl.int32, bitcast=True) >> 23
        exponent = tl.minimum(tl.maximum(exponent, 32), 254) - 14  # The unit and its inverse stay normal numbers.
        unit, inverse = power_of_two(exponent)
        x *= inverse[:, None]
    return x, unit


@triton.jit
def times_block(x: tl.tensor, unit: tl.tensor, block: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr):
    """acc + x @ block, where `unit` has the block's unit times that of each row of x. acc may be None."""
    if x.dtype == tl.float16:
        y = tl.dot(x, block) * unit[:, None]
        if acc is not None:
            y += acc
    else:
        y = dot(x, block, acc, PRECISION)
    return y


@triton.jit
def unit_pointers(units: tl.tensor, i_block: tl.tensor, d_v: tl.tensor, V: tl.constexpr):
    """In a scan's units [chunks, HV, 2, V]: those of the state and of D, or of their gradients."""
    return units + i_block * 2 * V + d_v, units + (i_block * 2 + 1) * V + d_v


@triton.jit
def shares_kernel(
    of_blocks: tl.tensor, units: tl.tensor, d_units: tl.tensor, shares: tl.tensor, V: tl.constexpr, ALL_V: tl.constexpr
):
    """Store the units of grad_keys.cu's four sums over V: each term's as a share of the largest, then the largest.

    The sums are those of S do, S dR, dS D and S dS, and `shares` is [chunks, HV, 4, V + 2].
    """
    i_block, d_v = tl.program_id(0).to(tl.int64), tl.arange(0, ALL_V)
    p_S, p_D = unit_pointers(units, i_block, d_v, V)
    p_dS, p_dD = unit_pointers(d_units, i_block, d_v, V)
    S, D = tl.load(p_S, mask=d_v < V, other=0.0), tl.load(p_D, mask=d_v < V, other=0.0)
    dS, dD = tl.load(p_dS, mask=d_v < V, other=0.0), tl.load(p_dD, mask=d_v < V, other=0.0)
    terms = (S, S * (dD * (inverse_unit(of_blocks, i_block) * DR_UNITS)), dS * D, S * dS)
    for i in tl.static_range(4):
        p, largest = shares + (i_block * 4 + i) * (V + 2), tl.maximum(tl.max(terms[i]), 2.0**-120)
        tl.store(p + d_v, terms[i] / largest, mask=d_v < V)
        tl.store(p + V, largest)
