"""Routing on the device: sort the (token, slot) pairs by expert, and cut each expert's range into tiles.

It is a counting sort in two passes over spans of pairs. It is stable and needs no atomics, so it is repeatable.
A pair's position in the sorted order is its place.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..buffers import Array
from ..launch import ceil_div, strided, tile_for
from ..tile_math import await_turn

_BLOCK = 128  # pairs that are placed at a time
_BAND = tl.constexpr(16)  # the most rows of tiles in a band
_MOST_SPANS = 128  # Each span's program reads the counts of all of them.


class Routing(NamedTuple):
    """Pairs with an id outside 0..E-1 have no place, so the last places may be unwritten."""

    pairs: Array  # [P], by place: token * k + slot
    tokens: Array  # [P], by place
    weights: Array  # [P], by place, in fp32
    bounds: Array  # [E, 2]: each expert's first place, and the end of its places
    tiles: Array  # [tiles, 3]: an expert, a first place, and that expert's end.
    tiles_used: Array  # [1]. The others are spare, and unwritten.
    tickets: Array  # [1]: the counter from which a CUDA kernel draws its tiles. It is zero before and after each.


@triton.jit
def experts_of(ids: tl.tensor, pairs: tl.tensor, P: tl.tensor, E: tl.tensor):
    """Return each pair's expert, and whether it has one."""
    b_ids = tl.load(ids + pairs, mask=pairs < P, other=-1)
    routed = (b_ids >= 0) & (b_ids < E)
    return tl.where(routed, b_ids, 0).to(tl.int32), routed


@triton.jit
def count_span(ids: tl.tensor, P: tl.tensor, span: tl.tensor, E: tl.tensor, ALL_E: tl.constexpr, BP: tl.constexpr):
    """Count how often this program's span names each expert."""
    count = tl.zeros([ALL_E], tl.int32)
    for first in range(0, span, BP):
        experts, routed = experts_of(ids, tl.program_id(0) * span + first + tl.arange(0, BP), P, E)
        count += tl.histogram(experts, ALL_E, mask=routed)
    return count


@triton.jit(do_not_specialize=["P", "span", "E"])
def count_kernel(
    ids: tl.tensor,
    counts: tl.tensor,
    P: tl.tensor,
    span: tl.tensor,
    E: tl.tensor,
    ALL_E: tl.constexpr,
    BP: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    await_turn(STARTS_EARLY)
    tl.store(counts + tl.program_id(0) * ALL_E + tl.arange(0, ALL_E), count_span(ids, P, span, E, ALL_E, BP))


@triton.jit
def list_tiles(out: tl.tuple, starts: tl.tensor, ends: tl.tensor, height: tl.tensor):
    """The programs take turns at each expert's first tile, its second, and so on."""
    own = tl.cdiv(ends - starts, height)
    before = tl.cumsum(own, 0) - own
    tl.store(out.tiles_used, tl.sum(own, 0))
    for i in range(tl.program_id(0), tl.max(own, 0), tl.num_programs(0)):
        p = out.tiles + 3 * (before + i)
        tl.store(p, tl.arange(0, own.shape[0]), mask=i < own)
        tl.store(p + 1, starts + i * height, mask=i < own)
        tl.store(p + 2, ends, mask=i < own)


@triton.jit(do_not_specialize=["P", "span", "E", "slots", "height"])
def place_kernel(
    ids: tl.tensor,
    weights: tl.tuple,
    counts: tl.tensor,
    out: tl.tuple,
    P: tl.tensor,
    span: tl.tensor,
    E: tl.tensor,
    slots: tl.tensor,
    height: tl.tensor,
    ALL_E: tl.constexpr,
    BS: tl.constexpr,
    BP: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    """Fill the `Routing`. A single span needs no `count_kernel` before it."""
    await_turn(STARTS_EARLY)
    i_span, spans, e, i = tl.program_id(0), tl.num_programs(0), tl.arange(0, ALL_E), tl.arange(0, BP)
    load, earlier = tl.zeros([ALL_E], tl.int32), tl.zeros([ALL_E], tl.int32)
    if spans == 1:
        load = count_span(ids, P, span, E, ALL_E, BP)
    else:
        for first in range(0, spans, BS):
            others = first + tl.arange(0, BS)[:, None]
            count = tl.load(counts + others * ALL_E + e[None, :], mask=others < spans, other=0)
            load += tl.sum(count, 0)
            earlier += tl.sum(tl.where(others < i_span, count, 0), 0)
    ends = tl.cumsum(load, 0)
    tl.store(out.bounds + 2 * e, ends - load, mask=e < E)
    tl.store(out.bounds + 2 * e + 1, ends, mask=e < E)
    list_tiles(out, ends - load, ends, height)
    tl.store(out.tickets, 0)

    next_place = ends - load + earlier
    for first in range(0, span, BP):
        pairs = i_span * span + first + i
        experts, routed = experts_of(ids, pairs, P, E)
        tokens, slot = pairs // slots, pairs % slots
        weight = tl.load(weights[0] + tokens.to(tl.int64) * weights[1] + slot.to(tl.int64) * weights[2], mask=routed)
        ahead = (tl.where(routed, experts, -1)[:, None] == experts[None, :]) & (i[:, None] < i[None, :])
        places = tl.gather(next_place, experts, 0) + tl.sum(ahead.to(tl.int32), 0)
        next_place += tl.histogram(experts, ALL_E, mask=routed)
        tl.store(out.pairs + places, pairs, mask=routed)
        tl.store(out.tokens + places, tokens, mask=routed)
        tl.store(out.weights + places, weight.to(tl.float32), mask=routed)


def route(ids: Array, weights: Array, E: int, height: int) -> Routing:
    """Sort the dense ids [T, k], which have at least one element, into tiles of `height` places."""
    P, ALL_E = ids.numel(), tile_for(max(E, 32))
    span = _BLOCK * ceil_div(P, _BLOCK * _MOST_SPANS)
    spans, tiles = ceil_div(P, span), P // height + min(E, P)  # Each expert in use can end in one partial tile.

    def new(*shape: int, dtype: torch.dtype = torch.int32) -> Array:
        return ids.new_empty(shape, dtype=dtype)

    counts = new(spans, ALL_E)
    out = Routing(new(P), new(P), new(P, dtype=torch.float32), new(E, 2), new(tiles, 3), new(1), new(1))
    if spans > 1:
        ids.plan.launch(count_kernel, spans, ids, counts, P, span, E, ALL_E, _BLOCK)
    ids.plan.launch(
        place_kernel, spans,
        ids, strided(weights), counts, out, P, span, E, ids.shape[1], height, ALL_E, max(1, 4096 // ALL_E), _BLOCK,
    )  # fmt: skip
    return out


@triton.jit
def locate_tile(routing: tl.tuple, i: tl.tensor):
    """Return whether tile i is a spare one, its expert, its first place, and the end of that expert's places."""
    p = routing.tiles + 3 * i
    return i >= tl.load(routing.tiles_used), tl.load(p), tl.load(p + 1), tl.load(p + 2)


@triton.jit
def locate_in_bands(routing: tl.tuple, BM: tl.constexpr, ACROSS: tl.constexpr):
    """Return what `locate_tile` does for this program, and then which of the ACROSS tiles of columns it takes.

    An expert's tiles are taken in bands of rows, column by column. Those that run at once then share their operands in
    L2, however large the expert is.
    """
    spare, expert, listed, end = locate_tile(routing, tl.program_id(0) // ACROSS)
    first = tl.load(routing.bounds + 2 * expert, mask=~spare, other=0)
    down = tl.where(spare, 1, tl.cdiv(end - first, BM))
    index = tl.where(spare, 0, (listed - first) // BM) * ACROSS + tl.program_id(0) % ACROSS
    band = tl.cdiv(down, tl.cdiv(down, _BAND))
    top = index // (band * ACROSS) * band
    height, within = tl.minimum(band, down - top), index - top * ACROSS
    return spare, expert, first + (top + within % height) * BM, end, within // height


@triton.jit
def through(table: tl.tensor, places: tl.tensor, m_places: tl.tensor):
    """Return table[places], or the places themselves if there is no table."""
    if table is not None:
        places = tl.load(table + places, mask=m_places, other=0)
    return places
