"""An adapter's two products with the gradient of its projection's output, in one pass over that.

The gradient of B sums over an expert's places, and the gradient of low sums over the columns. A program takes some
columns of one expert, so it finishes its rows of the first, and leaves a share of the second.
"""

import triton
import triton.language as tl

from ..tile_math import await_turn
from .outer import add_outer, new_sum, store_sum
from .products import load_weights
from .views import below, load_tile, mixed_dot, store_tile


@triton.jit(do_not_specialize=["E"])
def twofold_kernel(
    x: tl.tuple,
    term: tl.tuple,
    B_transposed: tl.tuple,
    shares: tl.tuple,
    routing: tl.tuple,
    E: tl.tensor,
    D: tl.constexpr,
    BM: tl.constexpr,
    BD: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    """Sum the term, as `outer_kernel` does, and fill shares [tiles of columns, places, BR]."""
    await_turn(STARTS_EARLY)
    expert, i_tile = tl.program_id(0) % E, tl.program_id(0) // E
    first_column, ranks = i_tile * BD, tl.arange(0, term.BR)
    columns, m_columns = first_column + tl.arange(0, BD), below(first_column, BD, D)
    start, end = tl.load(routing.bounds + 2 * expert), tl.load(routing.bounds + 2 * expert + 1)
    B = load_weights(B_transposed, None, expert, 0, first_column, term.R, D, term.BR, BD)
    total = new_sum(term, BD)
    for first in range(start, end, BM):
        places = first + tl.arange(0, BM)
        m_places = places < end
        b_x = load_tile(x, 0, places, m_places, columns, m_columns)
        total = add_outer(total, term, 0, places, m_places, b_x, "tf32")
        store_tile(shares, i_tile, places, m_places, ranks, ranks < term.BR, mixed_dot(b_x, B, None, "tf32"))
    store_sum(total, term, 0, expert, columns, m_columns)


@triton.jit(do_not_specialize=["tiles", "E"])
def add_shares_kernel(
    shares: tl.tuple,
    low: tl.tuple,
    scaling: tl.tensor,
    WEIGHS: tl.constexpr,
    routing: tl.tuple,
    tiles: tl.tensor,
    E: tl.tensor,
    BR: tl.constexpr,
    BM: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    """Fill low with the sum of the shares, times `scaling`, and with WEIGHS times each place's routing weight."""
    await_turn(STARTS_EARLY)
    places, ranks = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BR)
    m_places = places < tl.load(routing.bounds + 2 * E - 1)
    total = tl.zeros([BM, BR], tl.float32)
    for i_tile in range(tiles):
        total += load_tile(shares, i_tile, places, m_places, ranks, ranks < BR)
    if WEIGHS:
        total *= tl.load(routing.weights + places, mask=m_places, other=0.0)[:, None]
    store_tile(low, 0, places, m_places, ranks, ranks < BR, total * scaling)
