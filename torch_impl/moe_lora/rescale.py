"""fp32 rows as fp16 rows and a power of two for each, so that fp16 tensor cores can take values of any size."""

import torch
import triton
import triton.language as tl

from ..buffers import Array
from ..launch import ceil_div, strided, tile_for
from ..tile_math import power_of_two
from .views import below, load_tile, store_tile


@triton.jit
def scale_for(largest: tl.tensor):
    """Return the power of two that, as a unit, brings this fp32 magnitude to [2^14, 2^15), and its inverse."""
    return power_of_two(tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 14, 1))


@triton.jit
def scaled_rows(x: tl.tensor):
    """Return a tile in fp16's range, and each row's scale. An infinite entry must not wipe out its neighbours."""
    scale, inverse = scale_for(tl.max(tl.where(tl.abs(x) < float("inf"), tl.abs(x), 0.0), 1))
    return x * inverse[:, None], scale


@triton.jit(do_not_specialize=["P"])
def rescale_kernel(
    x: tl.tuple, out: tl.tuple, scales: tl.tensor, P: tl.tensor,
    WAYS: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    rows, d = tl.program_id(0) * BM + tl.arange(0, BM), tl.arange(0, BD)
    largest = tl.zeros([BM, BD], tl.float32)
    for way in range(WAYS):
        for first in range(0, D, BD):
            largest = tl.maximum(largest, tl.abs(load_tile(x, way, rows, rows < P, first + d, below(first, BD, D))))
    scale, inverse = scale_for(tl.max(largest, 1))
    tl.store(scales + rows, scale, mask=rows < P)
    for way in range(WAYS):
        for first in range(0, D, BD):
            b_x = load_tile(x, way, rows, rows < P, first + d, below(first, BD, D))
            store_tile(out, way, rows, rows < P, first + d, below(first, BD, D), b_x * inverse[:, None])


def rescale(x: Array) -> tuple[Array, Array]:
    """Return x [ways, P, D] in fp16, and the scales [P] to multiply it by. The ways share them."""
    ways, P, D = x.shape
    out, scales, BD = x.new_empty(x.shape, dtype=torch.float16), x.new_empty((P,)), tile_for(D, 1024)
    BM = 2048 // BD
    x.plan.launch(rescale_kernel, ceil_div(P, BM), strided(x), strided(out), scales, P, ways, D, BM, BD)
    return out, scales
