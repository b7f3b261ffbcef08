"""State pools: each sequence names the slot that holds its state."""

from typing import Any

import triton
import triton.language as tl

from .problem import Problem


def pool_arguments(p: Problem) -> tuple[Any, ...]:
    """The slots as a view [N, m], then m and the pool's size."""
    if p.slots is None or p.initial_state is None:
        return None, 0, 0
    width, step = (p.slots.shape[1], p.slots.stride()[1]) if p.slots.ndim == 2 else (1, 1)
    return (p.slots, p.slots.stride()[0], step), width, p.initial_state.shape[0]


@triton.jit
def slot_of(slots: tl.tuple, width: tl.tensor, pool_size: tl.tensor, i_seq: tl.tensor, column: tl.tensor):
    """slots[i_seq, column] as int64. It is negative for padding, and if the column or the slot is out of range."""
    inside = (column >= 0) & (column < width)
    slot = tl.load(slots[0] + i_seq * slots[1] + column * slots[2], mask=inside, other=-1).to(tl.int64)
    return tl.where(slot < pool_size, slot, -1)
