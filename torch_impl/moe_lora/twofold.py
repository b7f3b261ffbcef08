"""An adapter's two products with the gradient of its projection's output, in one pass over that.

The gradient of B sums over an expert's places, and the gradient of low sums over the columns. A program takes some
columns of one expert, so it finishes its rows of the first, and leaves a share of the second.

Gate and up go in one launch, as two ways, since each launch leaves much of the card idle as it ends.
"""

import triton
import triton.language as tl

from ..tile_math import await_turn
from .products import load_weights
from .views import below, load_tile, mixed_dot, store_tile


@triton.jit(do_not_specialize=["E"])
def twofold_kernel(
    d: tl.tuple,
    low: tl.tuple,
    B_transposed: tl.tuple,
    out: tl.tuple,
    second: tl.tuple,
    shares: tl.tuple,
    routing: tl.tuple,
    E: tl.tensor,
    D: tl.constexpr,
    R: tl.constexpr,
    BR: tl.constexpr,
    BM: tl.constexpr,
    BD: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    """For each way of d, sum d^T low into `out` as `outer_kernel` does, and fill shares [ways * tiles, places, BR].

    `low`, `B_transposed` and `out` are the first way's. The second way's have their strides, and start at `second`.
    """
    await_turn(STARTS_EARLY)
    expert, i_share = tl.program_id(0) % E, tl.program_id(0) // E
    way, first_column = i_share // tl.cdiv(D, BD), i_share % tl.cdiv(D, BD) * BD
    p_low, p_B, p_out = low[0], B_transposed[0], out[0]
    if way == 1:
        p_low, p_B, p_out = second
    ranks, columns, m_columns = tl.arange(0, BR), first_column + tl.arange(0, BD), below(first_column, BD, D)
    start, end = tl.load(routing.bounds + 2 * expert), tl.load(routing.bounds + 2 * expert + 1)
    B = load_weights(
        (p_B, B_transposed[1], B_transposed[2], B_transposed[3]), None, expert, 0, first_column, R, D, BR, BD
    )
    total = tl.zeros([BD, BR], tl.float32)
    for first in range(start, end, BM):
        places = first + tl.arange(0, BM)
        m_places = places < end
        b_d = load_tile(d, way, places, m_places, columns, m_columns)
        b_low = load_tile((p_low, low[1], low[2], low[3]), 0, places, m_places, ranks, below(0, BR, BR))
        total = mixed_dot(tl.trans(b_d), b_low, total, "tf32")
        store_tile(shares, i_share, places, m_places, ranks, below(0, BR, BR), mixed_dot(b_d, B, None, "tf32"))
    store_tile((p_out, out[1], out[2], out[3]), expert, columns, m_columns, ranks, below(0, BR, R), total)


@triton.jit(do_not_specialize=["tiles", "E"])
def add_shares_kernel(
    shares: tl.tuple,
    lows: tl.tuple,
    scalings: tl.tuple,
    weights: tl.tensor,
    routing: tl.tuple,
    tiles: tl.tensor,
    E: tl.tensor,
    BR: tl.constexpr,
    BM: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    """Fill each way's low with the sum of its shares, times its scaling, and times any weights by place."""
    await_turn(STARTS_EARLY)
    places, ranks = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BR)
    m_places = places < tl.load(routing.bounds + 2 * E - 1)
    for way in tl.static_range(len(lows)):
        total = tl.zeros([BM, BR], tl.float32)
        for i_tile in range(tiles):
            total += load_tile(shares, way * tiles + i_tile, places, m_places, ranks, below(0, BR, BR))
        if weights is not None:
            total *= tl.load(weights + places, mask=m_places, other=0.0)[:, None]
        store_tile(lows[way], 0, places, m_places, ranks, below(0, BR, BR), total * scalings[way])
