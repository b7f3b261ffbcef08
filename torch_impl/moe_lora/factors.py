"""Copies of the adapters' factors, for a call in which every tile would otherwise pay for their dtype or layout."""

import torch
import triton
import triton.language as tl

from ..buffers import Array
from ..launch import ceil_div, strided

_TILE = 64


@triton.jit
def experts_first_kernel(
    factor: tl.tuple, copy: tl.tensor, E: tl.tensor, size: tl.tensor, width: tl.tensor, TILE: tl.constexpr
):
    """Make a dense copy of [E, size / width, width]. A tile is read along the experts, and written across them."""
    expert_tiles = tl.cdiv(E, TILE)
    experts = (tl.program_id(0) % expert_tiles * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    elements = (tl.program_id(0) // expert_tiles * TILE + tl.arange(0, TILE))[None, :]
    rows, columns = (elements // width).to(tl.int64), (elements % width).to(tl.int64)
    mask = (experts < E) & (elements < size)
    x = tl.load(factor[0] + experts * factor[1] + rows * factor[2] + columns * factor[3], mask=mask)
    tl.store(copy + experts * size + elements, x.to(copy.dtype.element_ty), mask=mask)


def readable(factor: Array, dtype: torch.dtype) -> Array:
    """Return a factor in this dtype, with one of each expert's two axes dense.

    PEFT's B has the expert as its innermost axis, so each element of one expert lies in a sector of its own.
    """
    has_a_dense_axis = 1 in factor.stride()[1:]
    if factor.dtype == dtype and has_a_dense_axis:
        return factor
    (E, height, width), copy = factor.shape, factor.new_empty(factor.shape, dtype=dtype)
    if has_a_dense_axis:
        factor.plan.call(torch.Tensor.copy_, copy, factor)
    else:
        programs = ceil_div(E, _TILE) * ceil_div(height * width, _TILE)
        factor.plan.launch(experts_first_kernel, programs, strided(factor), copy, E, height * width, width, TILE=_TILE)
    return copy
