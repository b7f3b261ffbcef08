"""Routing on the device: sort the (token, slot) pairs by expert, and find the rows of each GEMM tile."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import tile_for


@triton.jit(do_not_specialize=["P"])
def route_kernel(ids: tl.tensor, order: tl.tensor, bounds: tl.tensor, P: tl.tensor, BP: tl.constexpr):
    """A counting sort with one program per expert. It is stable and needs no atomics, so it is repeatable."""
    expert = tl.program_id(0)
    earlier = tl.zeros([BP], tl.int32)
    for first in range(0, P, BP):
        pairs = first + tl.arange(0, BP)
        b_ids = tl.load(ids + pairs, mask=pairs < P, other=-1)
        earlier += ((b_ids >= 0) & (b_ids < expert)).to(tl.int32)
    position = tl.sum(earlier, 0)
    tl.store(bounds + 2 * expert, position)
    for first in range(0, P, BP):
        pairs = first + tl.arange(0, BP)
        mine = (tl.load(ids + pairs, mask=pairs < P, other=-1) == expert).to(tl.int32)
        tl.store(order + position + tl.cumsum(mine, 0) - 1, pairs, mask=mine == 1)
        position += tl.sum(mine, 0)
    tl.store(bounds + 2 * expert + 1, position)


def route(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """For dense ids [T, k]: the pairs token * k + slot in the order of their experts, and each expert's range [E, 2].

    Pairs with an id outside 0..E-1 are in no range.
    """
    order = ids.new_empty(ids.numel(), dtype=torch.int32)
    bounds = ids.new_empty((experts, 2), dtype=torch.int32)
    block = 512 if ids.numel() <= 2048 else 4096
    route_kernel[(experts,)](ids, order, bounds, ids.numel(), BP=tile_for(block), num_warps=8)
    return order, bounds


@triton.jit
def locate_tile(bounds: tl.tensor, E: tl.tensor, column_tiles: tl.tensor, ALL_E: tl.constexpr, BM: tl.constexpr):
    """This program's expert, its range in the sorted pairs and its column tile. A spare program gets an empty range.

    An expert's programs are neighbours, so its weights come from memory once and then from L2.
    """
    i_rows, i_columns = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
    e = tl.arange(0, ALL_E)
    starts = tl.load(bounds + 2 * e, mask=e < E, other=0)
    ends = tl.load(bounds + 2 * e + 1, mask=e < E, other=0)
    tiles = (ends - starts + BM - 1) // BM
    within = i_rows - (tl.cumsum(tiles, 0) - tiles)
    hit = (within >= 0) & (within < tiles)
    expert = tl.sum(tl.where(hit, e, 0), 0).to(tl.int64)
    return expert, tl.sum(tl.where(hit, starts + within * BM, 0), 0), tl.sum(tl.where(hit, ends, 0), 0), i_columns
