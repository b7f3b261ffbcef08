"""A few long sequences, cut into segments so that the whole card has work.

forward.cu first finds each segment's map of the state, and compose.py turns the maps into the state that each segment
starts from. All segments can then be walked at once. No history is dropped, so this is exact for any gate.

Nothing needs the map of a sequence's last segment. Its B holds the sequence's initial state instead.
"""

import torch

from ...buffers import Array, Size
from ...launch import card, ceil_div
from ..compose import Maps, plan_composition
from ..problem import Problem
from ..sequences import Chunks, plan_chunks
from . import launch

_SHORTEST = 128  # tokens. On an H100, composing one more map takes as long as walking seven tokens twice.


def _width(p: Problem) -> int:
    """Return how many channels of V one program walks."""
    return 64 if p.sizes[5] % 128 else 128


def _maps_width(p: Problem) -> int:
    """Return how many columns of B beside M one program finds. If it can hold both, it prepares each block once."""
    K, V = p.sizes[4:]
    if K == V and (K == 64 or p.q.dtype == torch.bfloat16):
        return K + V
    return min(K, _width(p))


def _in_a_row(p: Problem) -> Size:
    """Return how many segments a row of the batch has when each multiprocessor takes one."""
    B, _, _, HV, _, V = p.sizes
    return max(1, card(p.q.device).multiprocessors // max(1, B * HV * V // _width(p)))


def _length(p: Problem, multiple_of: int) -> Size:
    """Return the length that gives each multiprocessor one segment, unless the maps would then be too many."""
    T = p.q.shape[1]
    shortest = _SHORTEST
    while 2 * shortest * shortest < 7 * T:
        shortest *= 2
    return max(shortest, ceil_div(T, _in_a_row(p) * multiple_of) * multiple_of)


def segments_save_time(p: Problem, slowdown: int) -> bool:
    """Return whether segments are faster, if a token in one takes `slowdown` times as long as in a whole sequence."""
    T = p.q.shape[1]
    longest = T if p.cu_seqlens is None else 2 * T // (p.sequences + 1)  # Only the device knows, so this is a guess.
    # The next line implies this one, which spares most plans the conditions on a segment's length.
    if _in_a_row(p) <= slowdown or longest < slowdown * 2 * _SHORTEST:
        return False
    return bool(longest >= slowdown * (_length(p, 16) + _SHORTEST))


def _fields(p: Problem, segments: Chunks, maps: Maps) -> launch.Fields:
    sizes = {"length": segments.size, "count": segments.slots, "each": segments.each}
    return {"table": segments.table, **sizes, **maps._asdict()}


def segment_states(p: Problem, multiple_of: int) -> tuple[Chunks, Maps]:
    """Plan the segments and their maps. Each B becomes the state that the next segment starts from."""
    B, T, _, HV, K, V = p.sizes
    segments = plan_chunks(B, T, _length(p, multiple_of), p.cu_seqlens, at_least=1)
    carried = torch.bfloat16 if p.q.dtype == torch.bfloat16 else torch.float32
    maps = Maps(
        added=p.q.new_empty((segments.slots, HV, V, K), dtype=torch.float32).mT,
        carried=p.q.new_empty((segments.slots, HV, K, K), dtype=carried).mT,
        diagonal=p.q.new_empty((segments.slots, HV, K), dtype=torch.float32),
    )
    launch.find_maps(p, _fields(p, segments, maps), _maps_width(p))
    plan_composition(maps, segments)
    return segments, maps


def segmented(p: Problem) -> tuple[Array, Array]:
    """Plan the forward, and return o and the final state."""
    return launch.replay(p, _fields(p, *segment_states(p, multiple_of=16)), _width(p))
