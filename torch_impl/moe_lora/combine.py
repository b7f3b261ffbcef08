"""The sum over each token's slots: in fp32 and in slot order, so it is repeatable."""

import triton
import triton.language as tl

from ..buffers import Array
from ..launch import ceil_div, strided, tile_for
from ..tile_math import await_turn
from .operands import PerPair


@triton.jit(do_not_specialize=["T", "slots", "E"])
def combine_kernel(
    per_pair: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    weights: tl.tuple,
    out: tl.tensor,
    row_stride: tl.tensor,
    T: tl.tensor,
    slots: tl.tensor,
    E: tl.tensor,
    H: tl.tensor,
    BT: tl.constexpr,
    BH: tl.constexpr,
    GRAIN: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    await_turn(STARTS_EARLY)
    column_tiles = tl.cdiv(H, BH)
    t = (tl.program_id(0) // column_tiles).to(tl.int64) * BT + tl.arange(0, BT)[:, None, None]
    run = tl.program_id(0) % column_tiles * (BH // GRAIN) + tl.arange(0, BH // GRAIN)[None, :, None]
    d, runs = run * GRAIN + tl.arange(0, GRAIN)[None, None, :], tl.cdiv(H, GRAIN)
    total = tl.zeros([BT, BH // GRAIN, GRAIN], tl.float32)
    for slot in range(slots):
        pairs = t * slots + slot
        expert = tl.load(ids + pairs, mask=t < T, other=-1)
        # A skipped pair's row was never written and its weight may be anything: neither is read.
        routed = (expert >= 0) & (expert < E)
        row = tl.load(per_pair + pairs * H + d, mask=routed & (d < H), other=0.0).to(tl.float32)
        if scales is not None:
            row *= tl.load(scales + pairs * runs + run, mask=routed & (run < runs), other=0.0)
        if weights is not None:
            p = weights[0] + t * weights[1] + tl.cast(slot, tl.int64) * weights[2]
            row *= tl.load(p, mask=routed, other=0.0).to(tl.float32)
        total += row
    tl.store(out + t * row_stride + d, total.to(out.dtype.element_ty), mask=(t < T) & (d < H))


def combine(per_pair: PerPair, ids: Array, weights: Array | None, E: int, out: Array) -> None:
    """Fill out [T, H] with the sum of each token's routed rows of [P, H], weighted if there are weights."""
    (T, slots), H = ids.shape, out.shape[1]
    BH = tile_for(H, 1024)
    BT = 1024 // BH
    out.plan.launch(
        combine_kernel, ceil_div(T, BT) * ceil_div(H, BH),
        per_pair.values, per_pair.scales, ids, None if weights is None else strided(weights), out, out.stride(0),
        T, slots, E, H, BT, BH, per_pair.grain,
    )  # fmt: skip
