"""Finding the Python loops in a recording. As a scan, a loop compiles at once, and is rounded as a recurrence is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .nodes import Node

_FEWEST_TURNS, _LONGEST_TURN = 3, 1000
_MOST_OPERANDS = 6


class Loop(NamedTuple):
    """Equal runs of steps. Each reads only its own values, those of the turn before, and those from before the loop."""

    start: int
    period: int
    turns: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.turns


def _runs(is_set: np.ndarray) -> np.ndarray:
    """Return the start and the stop of each run of True."""
    return np.flatnonzero(np.diff(is_set, prepend=False, append=False)).reshape(-1, 2)


def _is_sound(loop: Loop, operands: np.ndarray, nodes: Sequence[Node]) -> bool:
    by_turn = operands[loop.start : loop.stop].reshape(loop.turns, loop.period, -1)
    first, steps = by_turn[0], np.diff(by_turn, axis=0)
    moves = steps[0] > 0
    if (
        (steps != steps[0]).any()
        or (first[~moves] >= loop.start).any()
        or (first[moves] < loop.start - loop.period).any()
    ):
        return False
    carried = [(nodes[i], nodes[i + loop.period]) for i in first[moves & (first < loop.start)]]
    return all(x.shape is not None and (x.shape, x.dtype) == (later.shape, later.dtype) for x, later in carried)


def _carries(loop: Loop, operands: np.ndarray) -> int:
    first, second = (operands[start : start + loop.period] for start in (loop.start, loop.start + loop.period))
    return len(np.unique(first[(first != second) & (first < loop.start)]))


def _best_in(start: int, stop: int, period: int, operands: np.ndarray, nodes: Sequence[Node]) -> Loop | None:
    """A turn could be taken to begin at any of its steps. It does so where the fewest values are carried over."""
    loops = [Loop(first, period, (stop - first) // period) for first in range(start, start + period + 1)]
    loops = sorted((x for x in loops if x.turns >= _FEWEST_TURNS), key=lambda loop: _carries(loop, operands))
    return next((loop for loop in loops if _is_sound(loop, operands, nodes)), None)


def find_loops(nodes: Sequence[Node]) -> list[Loop]:
    """Return loops that do not overlap. Of two that are nested, it has the one with more turns."""
    index, numbers = {node: i for i, node in enumerate(nodes)}, dict[object, int]()
    forms, operands = np.empty(len(nodes), int), np.full((len(nodes), _MOST_OPERANDS), -1)
    for i, node in enumerate(nodes):
        own = [index[x] for x in node.arguments(Node)]
        forms[i] = numbers.setdefault(node.form if len(own) <= _MOST_OPERANDS else node, len(numbers))
        operands[i, : len(own)] = own[:_MOST_OPERANDS]

    spans = []
    for period in range(1, min(_LONGEST_TURN, len(nodes) // _FEWEST_TURNS) + 1):
        repeats = forms[:-period] == forms[period:]
        if repeats.sum() >= (_FEWEST_TURNS - 1) * period:
            steps = operands[period:] - operands[:-period]
            runs = _runs(repeats & ((steps == 0) | (steps == period)).all(1))
            runs = runs[runs[:, 1] - runs[:, 0] >= (_FEWEST_TURNS - 1) * period]
            spans += [(int(start), int(stop) + period, period) for start, stop in runs]

    loops, is_free = [], np.ones(len(nodes), bool)
    for start, stop, period in sorted(spans, key=lambda span: (span[0] - span[1]) // span[2]):
        if is_free[start + period : stop - period].all():
            free = start + np.flatnonzero(is_free[start:stop])
            if loop := _best_in(int(free[0]), int(free[-1]) + 1, period, operands, nodes):
                if is_free[loop.start : loop.stop].all():
                    loops.append(loop)
                    is_free[loop.start : loop.stop] = False
    return loops
