"""Scratch blocks as the scans read and write them: through pointers, or by Hopper's bulk tensor copies.

A scan has one warp on each scheduler, so every instruction that a load needs is on its critical path. A bulk copy needs
one, and Triton runs it ahead whatever consumes the tile.
"""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..buffers import Array
from .tiles import load_block, store_block


def stream(blocks: Array, rows: int, columns: int, bulk: bool) -> Array | TensorDescriptor:
    """The kernel argument for tiles [rows, columns] of dense blocks. A bulk copy could run into the next one."""
    if bulk and blocks.numel() and blocks.shape[-2] % rows == 0:
        width = blocks.shape[-1]
        return TensorDescriptor(blocks, [blocks.numel() // width, width], [width, 1], [rows, columns])
    return blocks


@triton.jit
def fetch(p: tl.tensor, i_block: tl.tensor, column: tl.tensor, R: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr):
    """All rows of a block [R, D], from `column` on."""
    if isinstance(p, tl.tensor_descriptor):
        tile = p.load([(i_block * R).to(tl.int32), column])
    else:
        tile = load_block(p, i_block, tl.arange(0, R), R, column + tl.arange(0, WIDTH), D)
    return tile


@triton.jit
def put(
    p: tl.tensor, i_block: tl.tensor, row: tl.tensor, column: tl.tensor, R: tl.constexpr, D: tl.constexpr, x: tl.tensor
):
    """Store x in a block [R, D], from `row` and `column` on."""
    if isinstance(p, tl.tensor_descriptor):
        p.store([(i_block * R + row).to(tl.int32), column], x)
    else:
        store_block(p, i_block, row + tl.arange(0, x.shape[0]), R, column + tl.arange(0, x.shape[1]), D, x)
