"""State pools: each sequence names the slot that holds its state."""

from typing import Any

import triton
import triton.language as tl

from .problem import Problem
from .tiles import state_pointers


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


@triton.jit
def load_initial_state(
    initial: tl.tuple,
    has_initial: tl.tensor,
    i_seq: tl.tensor,
    slot: tl.tensor,
    i_head: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    mask: tl.tensor,
):
    """The fp32 tile [V, K] that a sequence starts from. If it has no initial state, its slot is not read."""
    S = tl.zeros(mask.shape, tl.float32)
    if initial is not None:
        if True if has_initial is None else tl.load(has_initial + i_seq):
            S = tl.load(state_pointers(initial, slot, i_head, d_k, d_v), mask=mask, other=0.0).to(tl.float32)
    return S
