"""Blocks in fp16 that have the range of fp32, for fp16 inputs. They halve the traffic and the products of tf32.

With unit keys, a beta of at most 2 and a gate that only decays, no block of `prepare` has an entry above 2, but for U,
which stays in fp32. Those blocks are stored times LIFT, which keeps a decayed entry out of the subnormals.

The state, D and their gradients have no bound. In each chunk, each of their channels of V has a **unit**: the power of
two by which its stored numbers are to be multiplied.
"""

import triton
import triton.language as tl

from ..tile_math import dot, power_of_two

LIFT = tl.constexpr(2.0**13)  # as in hopper/problem.cuh
DR_UNITS = tl.constexpr(2.0**7)  # dR's unit over dD's: it is a sum of 64 of them, each times 2 at most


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
    """acc + x @ block, for a block of `prepare` and an x whose rows have these units. acc may be None."""
    if x.dtype == tl.float16:
        y = tl.dot(x, block) * (unit * (1 / LIFT))[:, None]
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
def shares_kernel(units: tl.tensor, d_units: tl.tensor, shares: tl.tensor, V: tl.constexpr, ALL_V: tl.constexpr):
    """Store the units of grad_keys.cu's four sums over V: each term's as a share of the largest, then the largest.

    The sums are those of S do, S dR, dS D and S dS, and `shares` is [chunks, HV, 4, V + 2].
    """
    i_block, d_v = tl.program_id(0).to(tl.int64), tl.arange(0, ALL_V)
    p_S, p_D = unit_pointers(units, i_block, d_v, V)
    p_dS, p_dD = unit_pointers(d_units, i_block, d_v, V)
    S, D = tl.load(p_S, mask=d_v < V, other=0.0), tl.load(p_D, mask=d_v < V, other=0.0)
    dS, dD = tl.load(p_dS, mask=d_v < V, other=0.0), tl.load(p_dD, mask=d_v < V, other=0.0)
    terms = (S, S * dD * DR_UNITS, dS * D, S * dS)
    for i in tl.static_range(4):
        p, largest = shares + (i_block * 4 + i) * (V + 2), tl.maximum(tl.max(terms[i]), 2.0**-120)
        tl.store(p + d_v, terms[i] / largest, mask=d_v < V)
        tl.store(p + V, largest)
