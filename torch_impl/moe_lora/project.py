"""The grouped GEMMs. They gather their rows, and compute x A^T in the base product's loop or in a pass before it.

A projection is the views (W, A, B). Gate and up go through as one: each has half of a tile's columns and of its ranks.
"""

import triton
import triton.language as tl

from ..tile_math import dot, sigmoid
from .route import locate_tile


@triton.jit
def shared_out(place: tl.tensor, TOTAL: tl.constexpr, WAYS: tl.constexpr):
    """For some of TOTAL places, their projections and their places within those projections' shares."""
    return place // (TOTAL // WAYS), place % (TOTAL // WAYS)


@triton.jit
def weight_columns(
    projections: tl.tuple, WHICH: tl.constexpr, way: tl.tensor, expert: tl.tensor, n: tl.tensor, N: tl.constexpr
):
    """Of W, A or B, as columns: pointers to view[expert, n, 0] in the projection that each way names, the stride of
    its last axis, and their mask. Offsets are int64.
    """
    first, last, wide = projections[0][WHICH], projections[len(projections) - 1][WHICH], n.to(tl.int64)
    p = tl.where(way == 0, first[0] + expert * first[1] + wide * first[2], last[0] + expert * last[1] + wide * last[2])
    return p[None, :], tl.where(way == 0, first[3], last[3]).to(tl.int64)[None, :], n[None, :] < N


@triton.jit
def load_columns(weights: tl.tuple, first: tl.tensor, d: tl.tensor, m_d: tl.tensor):
    """A tile [d, columns] from `weight_columns`, or by a bulk copy from (descriptor, expert, first column)."""
    if isinstance(weights[0], tl.tensor_descriptor):
        rows = weights[0].load([weights[1].to(tl.int32), weights[2], first])
        tile = tl.trans(rows.reshape(rows.shape[1], rows.shape[2]))
    else:
        p, step, m_n = weights
        tile = tl.load(p + d[:, None] * step + first * step, mask=m_n & m_d[:, None], other=0.0)
    return tile


@triton.jit
def products(
    x: tl.tuple,
    rows: tl.tensor,
    m_rows: tl.tensor,
    weights: tl.tuple,
    total: tl.tensor,
    more_weights: tl.tuple,
    more: tl.tensor,
    D: tl.constexpr,
    BD: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Add x[rows] times some weight columns to `total` and, unless they are None, times more of them to `more`."""
    d = tl.arange(0, BD)
    p_x = x[0] + rows.to(tl.int64) * x[1] + d[None, :].to(tl.int64) * x[2]
    for first in range(0, D, BD):
        m_d = d < (BD if D % BD == 0 else D - first)
        b_x = tl.load(p_x + tl.cast(first, tl.int64) * x[2], mask=m_rows & m_d[None, :], other=0.0)
        total = dot(b_x, load_columns(weights, first, d, m_d), total, PRECISION)
        if more_weights is not None:
            more = dot(b_x, load_columns(more_weights, first, d, m_d), more, PRECISION)
    return total, more


@triton.jit
def add_lora(total: tl.tensor, low: tl.tensor, b_B: tl.tensor, scaling: tl.tensor, PRECISION: tl.constexpr):
    if b_B.dtype == tl.float16:  # A large alpha / r could push x A^T out of range, so here it comes after the product.
        total += scaling * dot(low.to(b_B.dtype), b_B, None, PRECISION)
    else:
        total = dot((low * scaling).to(b_B.dtype), b_B, total, PRECISION)
    return total


@triton.jit
def load_ranks(B: tl.tuple, way_n: tl.tensor, way_r: tl.tensor, r: tl.tensor, R: tl.constexpr):
    """A tile [ranks, columns] of the matrix that has each projection's B^T on its diagonal."""
    p, step, m_n = B
    return tl.load(p + r[:, None] * step, mask=m_n & (r[:, None] < R) & (way_r[:, None] == way_n[None, :]), other=0.0)


@triton.jit
def lora_from_low(
    p_low: tl.tensor,
    m_rows: tl.tensor,
    projections: tl.tuple,
    way_n: tl.tensor,
    expert: tl.tensor,
    n: tl.tensor,
    scaling: tl.tensor,
    N: tl.constexpr,
    R: tl.constexpr,
    ALL_R: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """The LoRA term of columns n of the projections way_n, from the rows of x A^T that `low_rank_kernel` left."""
    B, total = weight_columns(projections, 2, way_n, expert, n, N), tl.zeros([p_low.shape[0], n.shape[0]], tl.float32)
    for first in range(0, ALL_R, 16):
        ranks = first + tl.arange(0, 16)
        way_r, r = shared_out(ranks, ALL_R, len(projections))
        b_low = tl.load(p_low + ranks[None, :], mask=m_rows, other=0.0)
        total = add_lora(total, b_low, load_ranks(B, way_n, way_r, r, R), scaling, PRECISION)
    return total


@triton.jit(do_not_specialize=["pairs_per_row"])
def low_rank_kernel(
    x: tl.tuple,
    projections: tl.tuple,
    low: tl.tensor,
    pairs_per_row: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    E: tl.tensor,
    D: tl.constexpr,
    R: tl.constexpr,
    ALL_E: tl.constexpr,
    ALL_R: tl.constexpr,
    BM: tl.constexpr,
    BD: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """low = x A^T in fp32, with its rows in the sorted order."""
    expert, start, end, _i_columns = locate_tile(bounds, E, 1, ALL_E, BM)
    if start >= end:
        return
    places = start + tl.arange(0, BM)[:, None]
    pairs = tl.load(order + places, mask=places < end, other=0)
    way_r, r = shared_out(tl.arange(0, ALL_R), ALL_R, len(projections))
    A, b_low = weight_columns(projections, 1, way_r, expert, r, R), tl.zeros([BM, ALL_R], tl.float32)
    b_low, _none = products(x, pairs // pairs_per_row, places < end, A, b_low, None, 0, D, BD, PRECISION)
    tl.store(low + places.to(tl.int64) * ALL_R + tl.arange(0, ALL_R)[None, :], b_low, mask=places < end)


@triton.jit(do_not_specialize=["keep", "pairs_per_row"])
def project_kernel(
    x: tl.tuple,
    projections: tl.tuple,
    first_W: tl.tensor_descriptor,
    second_W: tl.tensor_descriptor,
    low: tl.tensor,
    out: tl.tensor,
    trace: tl.tensor,
    keep: tl.tensor,
    scaling: tl.tensor,
    pairs_per_row: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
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
    """out[pair] = down(x) for one projection, and silu(gate(x)) * up(x) for two, with x = x[pair // pairs_per_row].

    With `keep`, gate and up go to trace [pairs, 2, N]. It is a run-time value, so a trace runs the binary that ships.
    `first_W` and `second_W` are None, or read each projection's W by bulk copies, which needs `low`.
    """
    WAYS: tl.constexpr = len(projections)
    DTYPE: tl.constexpr = out.dtype.element_ty
    expert, start, end, i_columns = locate_tile(bounds, E, tl.cdiv(N, BN), ALL_E, BM)
    if start >= end:
        return
    places = start + tl.arange(0, BM)[:, None]
    m_rows = places < end
    pairs = tl.load(order + places, mask=m_rows, other=0)
    sources, corner = pairs // pairs_per_row, i_columns * BN
    columns = corner + tl.arange(0, BN)

    if first_W is not None:  # A bulk copy fills a tile from one tensor, so each projection has its own product.
        p_low, way, W = low + places.to(tl.int64) * ALL_R, tl.zeros([BN], tl.int32), (first_W, expert, corner)
        total = lora_from_low(p_low, m_rows, projections, way, expert, columns, scaling, N, R, ALL_R, PRECISION)
        if WAYS == 2:
            up = lora_from_low(p_low, m_rows, projections, way + 1, expert, columns, scaling, N, R, ALL_R, PRECISION)
            gate, up = products(x, sources, m_rows, W, total, (second_W, expert, corner), up, D, BD, PRECISION)
        else:
            total, _none = products(x, sources, m_rows, W, total, None, 0, D, BD, PRECISION)
    else:
        way_n, n = shared_out(tl.arange(0, BN * WAYS), BN * WAYS, WAYS)
        n += corner
        W = weight_columns(projections, 0, way_n, expert, n, N)
        if low is None:
            way_r, r = shared_out(tl.arange(0, ALL_R), ALL_R, WAYS)
            A, B = (
                weight_columns(projections, 1, way_r, expert, r, R),
                weight_columns(projections, 2, way_n, expert, n, N),
            )
            total, b_low = tl.zeros([BM, BN * WAYS], tl.float32), tl.zeros([BM, ALL_R], tl.float32)
            total, b_low = products(x, sources, m_rows, W, total, A, b_low, D, BD, PRECISION)
            total = add_lora(total, b_low, load_ranks(B, way_n, way_r, r, R), scaling, PRECISION)
        else:
            p_low = low + places.to(tl.int64) * ALL_R
            total = lora_from_low(p_low, m_rows, projections, way_n, expert, n, scaling, N, R, ALL_R, PRECISION)
            total, _none = products(x, sources, m_rows, W, total, None, 0, D, BD, PRECISION)
        if WAYS == 2:
            gate, up = tl.split(total.reshape(BM, 2, BN).permute(0, 2, 1))

    rows, mask = pairs.to(tl.int64) * N, m_rows & (columns[None, :] < N)
    if WAYS == 2:
        if keep != 0:
            tl.store(trace + 2 * rows + columns[None, :], gate, mask=mask)
            tl.store(trace + 2 * rows + N + columns[None, :], up, mask=mask)
        total = gate * sigmoid(gate) * up
    tl.store(out + rows + columns[None, :], total.to(DTYPE), mask=mask)
