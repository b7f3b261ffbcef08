"""The grouped GEMMs. Each gathers its rows, and computes x A^T in the same pass over x as the base product."""

import triton
import triton.language as tl

from ..tile_math import dot, sigmoid
from .route import locate_tile


@triton.jit
def load_weight(view: tl.tuple, expert: tl.tensor, n: tl.tensor, N: tl.constexpr, d: tl.tensor, D: tl.constexpr):
    """view[expert, n, d] as a tile [d, n], read in place through its strides, with int64 offsets."""
    p = view[0] + expert * view[1] + n[None, :].to(tl.int64) * view[2] + d[:, None].to(tl.int64) * view[3]
    return tl.load(p, mask=(n[None, :] < N) & (d[:, None] < D), other=0.0)


@triton.jit
def add_lora(
    base: tl.tensor,
    low_rank: tl.tensor,
    B: tl.tuple,
    expert: tl.tensor,
    n: tl.tensor,
    scaling: tl.tensor,
    N: tl.constexpr,
    R: tl.constexpr,
    ALL_R: tl.constexpr,
    PRECISION: tl.constexpr,
):
    b_B = load_weight(B, expert, n, N, tl.arange(0, ALL_R), R)
    # In fp16 a large alpha / r could push x A^T out of range, so there it is applied after the product.
    if b_B.dtype == tl.float16:
        out = base + scaling * dot(low_rank.to(tl.float16), b_B, None, PRECISION)
    else:
        out = dot((low_rank * scaling).to(b_B.dtype), b_B, base, PRECISION)
    return out


@triton.jit(do_not_specialize=["keep", "slots"])
def gate_up_kernel(
    x: tl.tuple,
    gate: tl.tuple,
    gate_A: tl.tuple,
    gate_B: tl.tuple,
    up: tl.tuple,
    up_A: tl.tuple,
    up_B: tl.tuple,
    hidden: tl.tensor,
    gate_out: tl.tensor,
    up_out: tl.tensor,
    keep: tl.tensor,
    slots: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    scaling: tl.tensor,
    E: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    ALL_E: tl.constexpr,
    ALL_R: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """hidden[pair] = silu(gate(x)) * up(x). `keep` is a run-time value, so a trace runs the binary that ships."""
    expert, start, end, i_columns = locate_tile(bounds, E, (N + BN - 1) // BN, ALL_E, BM)
    if start >= end:
        return
    m_rows = start + tl.arange(0, BM) < end
    pairs = tl.load(order + start + tl.arange(0, BM), mask=m_rows, other=0)
    p_x = x[0] + (pairs // slots).to(tl.int64)[:, None] * x[1]
    n, r = i_columns * BN + tl.arange(0, BN), tl.arange(0, ALL_R)

    b_gate, b_up = tl.zeros([BM, BN], tl.float32), tl.zeros([BM, BN], tl.float32)
    gate_low, up_low = tl.zeros([BM, ALL_R], tl.float32), tl.zeros([BM, ALL_R], tl.float32)
    for first in range(0, D, BD):
        d = first + tl.arange(0, BD)
        b_x = tl.load(p_x + d[None, :].to(tl.int64) * x[2], mask=m_rows[:, None] & (d[None, :] < D), other=0.0)
        b_gate = dot(b_x, load_weight(gate, expert, n, N, d, D), b_gate, PRECISION)
        b_up = dot(b_x, load_weight(up, expert, n, N, d, D), b_up, PRECISION)
        gate_low = dot(b_x, load_weight(gate_A, expert, r, R, d, D), gate_low, PRECISION)
        up_low = dot(b_x, load_weight(up_A, expert, r, R, d, D), up_low, PRECISION)
    b_gate = add_lora(b_gate, gate_low, gate_B, expert, n, scaling, N, R, ALL_R, PRECISION)
    b_up = add_lora(b_up, up_low, up_B, expert, n, scaling, N, R, ALL_R, PRECISION)

    offsets = pairs.to(tl.int64)[:, None] * N + n[None, :]
    mask = m_rows[:, None] & (n[None, :] < N)
    if keep != 0:
        tl.store(gate_out + offsets, b_gate, mask=mask)
        tl.store(up_out + offsets, b_up, mask=mask)
    tl.store(hidden + offsets, (b_gate * sigmoid(b_gate) * b_up).to(hidden.dtype.element_ty), mask=mask)


@triton.jit
def down_kernel(
    hidden: tl.tensor,
    down: tl.tuple,
    down_A: tl.tuple,
    down_B: tl.tuple,
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    scaling: tl.tensor,
    E: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    ALL_E: tl.constexpr,
    ALL_R: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """out[pair] = down(hidden[pair])."""
    expert, start, end, i_columns = locate_tile(bounds, E, (N + BN - 1) // BN, ALL_E, BM)
    if start >= end:
        return
    m_rows = start + tl.arange(0, BM) < end
    pairs = tl.load(order + start + tl.arange(0, BM), mask=m_rows, other=0).to(tl.int64)[:, None]
    n, r = i_columns * BN + tl.arange(0, BN), tl.arange(0, ALL_R)

    b_out, low = tl.zeros([BM, BN], tl.float32), tl.zeros([BM, ALL_R], tl.float32)
    for first in range(0, D, BD):
        d = first + tl.arange(0, BD)
        b_hidden = tl.load(hidden + pairs * D + d[None, :], mask=m_rows[:, None] & (d[None, :] < D), other=0.0)
        b_out = dot(b_hidden, load_weight(down, expert, n, N, d, D), b_out, PRECISION)
        low = dot(b_hidden, load_weight(down_A, expert, r, R, d, D), low, PRECISION)
    b_out = add_lora(b_out, low, down_B, expert, n, scaling, N, R, ALL_R, PRECISION)
    tl.store(out + pairs * N + n[None, :], b_out.to(out.dtype.element_ty), mask=m_rows[:, None] & (n[None, :] < N))
