"""The gradients of weights: for each expert, a sum over its places of outer products.

A term is one such gradient: its `out` [E, rows, R], and the `low` [places, WIDTH] that is one side of each product.
It is None if that gradient is not wanted.
"""

import triton
import triton.language as tl

from ..tile_math import await_turn
from .route import through
from .views import below, load_tile, mixed_dot, store_tile


@triton.jit
def new_sum(term: tl.tuple, BN: tl.constexpr):
    return tl.zeros([BN, 1 if term is None else term.BR], tl.float32)


@triton.jit
def add_outer(
    total: tl.tensor,
    term: tl.tuple,
    corner: tl.tensor,
    places: tl.tensor,
    m_places: tl.tensor,
    x: tl.tensor,
    PRECISION: tl.constexpr,
):
    """Return total + x^T low, for low's columns from `corner` on."""
    if term is not None:
        ranks = corner + tl.arange(0, term.BR)
        low = load_tile(term.low, 0, places, m_places, ranks, below(corner, term.BR, term.WIDTH))
        total = mixed_dot(tl.trans(x), low, total, PRECISION)
    return total


@triton.jit
def store_sum(
    total: tl.tensor, term: tl.tuple, corner: tl.tensor, expert: tl.tensor, rows: tl.tensor, m_rows: tl.tensor
):
    if term is not None:
        store_tile(
            term.out, expert, rows, m_rows, corner + tl.arange(0, term.BR), below(corner, term.BR, term.R), total
        )


@triton.jit(do_not_specialize=["E"])
def outer_kernel(
    x: tl.tuple,
    sources: tl.tensor,
    one: tl.tuple,
    two: tl.tuple,
    routing: tl.tuple,
    E: tl.tensor,
    H: tl.tensor,
    BM: tl.constexpr,
    BH: tl.constexpr,
    PRECISION: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    """Sum the terms whose other side is x[sources[place]]. An idle expert gets zeros. Two must each fit one tile.

    Neighbouring programs take the same columns of x for other experts, which then come from L2.
    """
    await_turn(STARTS_EARLY)
    across = tl.cdiv(one.R, one.BR)
    corner, i_rest = tl.program_id(0) % across * one.BR, tl.program_id(0) // across
    expert, h = i_rest % E, i_rest // E * BH + tl.arange(0, BH)
    start, end = tl.load(routing.bounds + 2 * expert), tl.load(routing.bounds + 2 * expert + 1)
    total, other = new_sum(one, BH), new_sum(two, BH)
    for first in range(start, end, BM):
        places = first + tl.arange(0, BM)
        m_places = places < end
        b_x = load_tile(x, 0, through(sources, places, m_places), m_places, h, h < H)
        total = add_outer(total, one, corner, places, m_places, b_x, PRECISION)
        other = add_outer(other, two, 0, places, m_places, b_x, PRECISION)
    store_sum(total, one, corner, expert, h, h < H)
    store_sum(other, two, 0, expert, h, h < H)
