"""A few long sequences, cut into segments so that the whole card has work.

forward.cu first finds each segment's map of the state, and compose.py turns the maps into the state that each segment
starts from. All segments can then be walked at once. No history is dropped, so this is exact for any gate.

Nothing needs the map of a sequence's last segment. Its B holds the sequence's initial state instead.

Each of the three kernels starts while the one before still runs, and waits for it only where it needs its results.
"""

from typing import NamedTuple

import torch

from ...buffers import Array, Size
from ...launch import card, ceil_div
from ..compose import Maps, plan_composition
from ..problem import Problem
from ..sequences import Chunks, plan_chunks
from . import launch
from .refusals import forward_refusal

_SHORTEST = 128  # tokens. On an H100, composing one more map takes as long as walking seven tokens twice.


class _Cut(NamedTuple):
    """How the work is dealt to programs."""

    width: int  # the channels of V that one program replays
    maps_width: int  # the columns of B beside M that one program finds
    in_a_row: Size  # the segments that a row of the batch may have


def _usual_cut(p: Problem) -> _Cut:
    """Each multiprocessor takes one segment. A program that can hold both B and M prepares each block only once."""
    B, _, _, HV, K, V = p.sizes
    width = 64 if V % 128 else 128
    holds_both = K == V and (K == 64 or p.q.dtype == torch.bfloat16)
    in_a_row = card(p.q.device).multiprocessors // max(1, B * HV * V // width)
    return _Cut(width, K + V if holds_both else min(K, width), max(1, in_a_row))


def _narrow_cut(p: Problem) -> _Cut:
    """Two programs share a segment, so fewer maps are composed. A quarter of the card is left for composing them."""
    B, _, _, HV, K, V = p.sizes
    in_a_row = 3 * card(p.q.device).multiprocessors // 4 // max(1, B * HV * V // 64)
    return _Cut(64, K, max(1, in_a_row))


def _length(p: Problem, cut: _Cut, multiple_of: int) -> Size:
    """Return the length that gives the cut its segments, unless the maps would then be too many."""
    T = p.q.shape[1]
    shortest = _SHORTEST
    while 2 * shortest * shortest < 7 * T:
        shortest *= 2
    return max(shortest, ceil_div(T, cut.in_a_row * multiple_of) * multiple_of)


def _longest(p: Problem) -> Size:
    """Return the length of the longest sequence. In a pack only the device knows it, so there it is a guess."""
    T = p.q.shape[1]
    return T if p.cu_seqlens is None else 2 * T // (p.sequences + 1)


def segments_save_time(p: Problem, slowdown: int) -> bool:
    """Return whether segments are faster, if a token in one takes `slowdown` times as long as in a whole sequence."""
    cut, longest = _usual_cut(p), _longest(p)
    # The next line implies this one, which spares most plans the conditions on a segment's length.
    if cut.in_a_row <= slowdown or longest < slowdown * 2 * _SHORTEST:
        return False
    return bool(longest >= slowdown * (_length(p, cut, 16) + _SHORTEST))


def narrow_segments_refusal(p: Problem) -> str | None:
    if p.sizes[4:] != (128, 128):
        return "K and V must be 128"
    return forward_refusal(p, dtypes=(torch.bfloat16,))


def narrow_segments_save_time(p: Problem) -> bool:
    """They do where composing would take a large share of the time. The limits were timed on an H200."""
    B, T, _, HV, _, _ = p.sizes
    return bool(B * HV <= 6 and _longest(p) >= 1024 and B * HV * T <= 18_000)


def _fields(p: Problem, segments: Chunks, maps: Maps) -> launch.Fields:
    sizes = {"length": segments.size, "count": segments.slots, "each": segments.each}
    return {"table": segments.table, **sizes, **maps._asdict()}


def segment_states(p: Problem, multiple_of: int, cut: _Cut | None = None) -> tuple[Chunks, Maps]:
    """Plan the segments and their maps. Each B becomes the state that the next segment starts from."""
    B, T, _, HV, K, V = p.sizes
    cut = cut or _usual_cut(p)
    segments = plan_chunks(B, T, _length(p, cut, multiple_of), p.cu_seqlens, at_least=1)
    carried = torch.bfloat16 if p.q.dtype == torch.bfloat16 else torch.float32
    maps = Maps(
        added=p.q.new_empty((segments.slots, HV, V, K), dtype=torch.float32).mT,
        carried=p.q.new_empty((segments.slots, HV, K, K), dtype=carried).mT,
        diagonal=p.q.new_empty((segments.slots, HV, K), dtype=torch.float32),
    )
    launch.find_maps(p, _fields(p, segments, maps), cut.maps_width)
    plan_composition(maps, segments)
    return segments, maps


def segmented(p: Problem, narrow: bool = False) -> tuple[Array, Array]:
    """Plan the forward, and return o and the final state."""
    cut = _narrow_cut(p) if narrow else _usual_cut(p)
    return launch.replay(p, _fields(p, *segment_states(p, 16, cut)), cut.width)
