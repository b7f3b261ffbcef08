"""The LoRA term of a projection. Its "low" is scaling * x A^T, by place, with zeros from rank R up to BR.

Each function does nothing for a projection that is None or has no adapter.
"""

import triton
import triton.language as tl

from ..tile_math import await_turn
from .products import load_weights, products
from .route import locate_tile, through
from .views import mixed_dot


@triton.jit
def low_pointers(p: tl.tuple, places: tl.tensor, ranks: tl.tensor):
    return p.low + places.to(tl.int64)[:, None] * p.BR + ranks[None, :]


@triton.jit
def finish_low(
    p: tl.tuple, low: tl.tensor, scales: tl.tensor, places: tl.tensor, m_places: tl.tensor, store: tl.tensor
):
    """Scale the product of the rows and A^T to make low, and store it if asked."""
    if p is not None and p.R > 0:
        if scales is not None:
            low *= tl.load(scales + places, mask=m_places, other=0.0)[:, None]
        low = (low * p.scaling).to(p.low.dtype.element_ty)
        if store:
            tl.store(low_pointers(p, places, tl.arange(0, p.BR)), low, mask=m_places[:, None])
    return low


@triton.jit
def add_lora(
    total: tl.tensor,
    p: tl.tuple,
    low: tl.tensor,
    first: tl.tensor,
    tile: tl.tuple,
    N: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Return total + low B^T, for the ranks from `first` on."""
    if p is not None and p.R > 0:
        b_B = load_weights(p.B, None, tile[0], tile[3], first, N, p.R, total.shape[1], low.shape[1])
        total = mixed_dot(low, b_B, total, PRECISION)
    return total


@triton.jit
def add_stored_lora(
    total: tl.tensor,
    p: tl.tuple,
    scales: tl.tensor,
    places: tl.tensor,
    tile: tl.tuple,
    N: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Do what `add_lora` does with the low that is in memory, in units of the rows' scales."""
    if p is not None and p.R > 0:
        for first in tl.range(0, p.R, 16, num_stages=3):
            low = tl.load(low_pointers(p, places, first + tl.arange(0, 16)), mask=tile[2][:, None], other=0.0)
            if scales is not None:
                low /= tl.load(scales + places, mask=tile[2], other=1.0)[:, None]
            total = add_lora(total, p, low, first, tile, N, PRECISION)
    return total


@triton.jit
def low_rank_kernel(
    x: tl.tuple,
    sources: tl.tensor,
    scales: tl.tensor,
    one: tl.tuple,
    two: tl.tuple,
    routing: tl.tuple,
    D: tl.constexpr,
    BM: tl.constexpr,
    BD: tl.constexpr,
    FAN_IN: tl.constexpr,
    PRECISION: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    """Store each projection's low, in a pass of its own."""
    await_turn(STARTS_EARLY)
    spare, expert, start, end = locate_tile(routing, tl.program_id(0))
    if spare:
        return
    places = start + tl.arange(0, BM)
    tile = (expert, through(sources, places, places < end), places < end, 0)
    idle, bulk = tl.zeros([1], tl.float32), (None, None)  # With no columns of W, the totals are not touched.
    _one, _two, low, other_low = products(x, one, two, bulk, tile, idle, idle, 0, D, BD, True, FAN_IN, PRECISION)
    finish_low(one, low, scales, places, places < end, True)
    finish_low(two, other_low, scales, places, places < end, True)
