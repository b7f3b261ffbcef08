"""Which tensor-core instruction a kernel may use on Hopper.

The ptxas of triton 3.6 and 3.7 can build a wgmma descriptor from the wrong register when two products use one fixed
address in shared memory with different layouts. On an H100 that gave an illegal access. A pipelined loop keeps each
operand in buffers of its own, so wgmma is for those loops, and any other kernel takes mma.sync.
"""

from collections.abc import Sequence

from ..buffers import Array
from ..lengths import is_multiple

_SHORTEST = 256  # A shorter sum may leave no loop.


def _is_copied_whole(x: Array, grain: int) -> bool:
    """Return whether Triton copies the tiles of the stack x in the background, 16 bytes at a time."""
    outer, *strides = x.stride()
    dense = 2 if strides[1] == 1 else 1
    rows_line_up = is_multiple(strides[2 - dense], grain) and is_multiple(x.shape[dense], grain)
    starts_aligned = x.data_ptr() % 16 == 0 and is_multiple(outer, 16)
    return strides[dense - 1] == 1 and rows_line_up and starts_aligned and x.element_size() == 2


def is_pipelined(rows: Array, others: Sequence[Array], depth: int = _SHORTEST) -> bool:
    """Return whether Triton pipelines a loop over `depth` that multiplies `rows` with stacks of fixed strides."""
    return depth >= _SHORTEST and _is_copied_whole(rows, 16) and all(_is_copied_whole(x, 8) for x in others)
