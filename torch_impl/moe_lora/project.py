"""The grouped GEMM of every projection, forward and backward. It gathers its rows, and adds LoRA in registers."""

import triton
import triton.language as tl

from ..tile_math import await_turn, sigmoid
from .low_rank import add_lora, add_stored_lora, finish_low
from .products import products, products_in_turn
from .rescale import scaled_rows
from .route import locate_in_bands, through
from .views import below, store_tile


@triton.jit(do_not_specialize=["keep"])
def project_kernel(
    x: tl.tuple,
    sources: tl.tensor,
    scales: tl.tensor,
    one: tl.tuple,
    two: tl.tuple,
    bulk_one: tl.tensor_descriptor,
    bulk_two: tl.tensor_descriptor,
    out: tl.tuple,
    out_scales: tl.tensor,
    targets: tl.tensor,
    kept: tl.tuple,
    keep: tl.tensor,
    routing: tl.tuple,
    N: tl.constexpr,
    D: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
    LOW: tl.constexpr,
    FAN_IN: tl.constexpr,
    PRECISION: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    """out[targets[place]] = one(row), or silu(one(row)) * two(row), or with FAN_IN one(row) + two(its second row).

    With `keep`, gate and up go to `kept`. It is a run-time value, so training and inference run the same binary.
    With LOW, each projection's low is computed here and stored; otherwise it is read.
    `out_scales` is None, or the `scales` of a `PerPair`.
    """
    await_turn(STARTS_EARLY)
    spare, expert, start, end, i_columns = locate_in_bands(routing, BM, (N + BN - 1) // BN)
    if spare:
        return
    places, corner = start + tl.arange(0, BM), i_columns * BN
    m_places, bulk = places < end, (bulk_one, bulk_two)
    tile, rows = (expert, through(sources, places, m_places), m_places, corner), through(targets, places, m_places)

    total, other = tl.zeros([BM, BN], tl.float32), tl.zeros([BM, BN], tl.float32)
    if not LOW:
        total = add_stored_lora(total, one, scales, places, tile, N, PRECISION)
        if FAN_IN:
            total = add_stored_lora(total, two, scales, places, tile, N, PRECISION)
        else:
            other = add_stored_lora(other, two, scales, places, tile, N, PRECISION)
    if FAN_IN and bulk_one is not None:
        total = products_in_turn(x, one, bulk, tile, total, N, D, BD, PRECISION)
    else:
        total, other, low, other_low = products(x, one, two, bulk, tile, total, other, N, D, BD, LOW, FAN_IN, PRECISION)
    if scales is not None:
        total *= tl.load(scales + places, mask=m_places, other=0.0)[:, None]
    if LOW:
        total = add_lora(total, one, finish_low(one, low, scales, places, m_places, corner == 0), 0, tile, N, PRECISION)
        other_low = finish_low(two, other_low, scales, places, m_places, corner == 0)
        if FAN_IN:
            total = add_lora(total, two, other_low, 0, tile, N, PRECISION)
        else:
            other = add_lora(other, two, other_low, 0, tile, N, PRECISION)

    columns, m_columns = corner + tl.arange(0, BN), below(corner, BN, N)
    if two is not None and not FAN_IN:
        if keep != 0:
            store_tile(kept, 0, rows, m_places, columns, m_columns, total)
            store_tile(kept, 1, rows, m_places, columns, m_columns, other)
        total = total * sigmoid(total) * other
    if out_scales is not None:
        total, scale = scaled_rows(total)
        tl.store(out_scales + rows.to(tl.int64) * ((N + BN - 1) // BN) + i_columns, scale, mask=m_places)
    store_tile(out, 0, rows, m_places, columns, m_columns, total)
