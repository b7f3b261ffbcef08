"""Per-token results of a pack. No other kernel writes the tokens that lie in no sequence, and they must be zero."""

import math

import torch
import triton
import triton.language as tl

from ..buffers import Array
from ..launch import card, ceil_div
from .sequences import Chunks

_BLOCK = 4096


@triton.jit(do_not_specialize=["N", "T"])
def padding_kernel(out: tl.tensor, table: tl.tensor, N: tl.tensor, T: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr):
    """`out` is a dense [T, width]. The programs take turns at its padding, counted as if the sequences were cut out."""
    start, end = tl.load(table), tl.load(table + N)
    padding = (T - (end - start)) * width
    for first in range(tl.program_id(0) * BLOCK, padding, tl.num_programs(0) * BLOCK):
        i = first + tl.arange(0, BLOCK)
        tl.store(out + tl.where(i < start * width, i, i + (end - start) * width), 0.0, mask=i < padding)


def clear_padding(out: Array, chunks: Chunks) -> None:
    """Only the device knows where the padding is. Most packs have none, so clearing all of `out` would be waste."""
    if chunks.table is not None and out.numel():
        programs, T = min(ceil_div(out.numel(), _BLOCK), card(out.device).multiprocessors), out.shape[1]
        out.plan.launch(
            padding_kernel, programs, out, chunks.table, chunks.sequences, T, math.prod(out.shape[2:]), BLOCK=_BLOCK
        )


def token_output(like: Array, chunks: Chunks, dtype: torch.dtype | None = None) -> Array:
    """Room for a dense result with the shape of `like`, which is [B, T, ...]."""
    clear_padding(out := like.new_empty(like.shape, dtype=dtype), chunks)
    return out
