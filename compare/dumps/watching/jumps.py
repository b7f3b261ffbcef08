"""Whether a loss or a gradient norm has jumped, judged by the run's own recent steps."""

import collections
import math
import statistics
from typing import NamedTuple

import numpy as np

_WINDOW, _FEWEST_STEPS, _LEVEL_STEPS = 50, 10, 9
_STEEPEST_FALL = 20  # The usual peak follows a falling series by at most this factor within the window.
_LEAST_FACTORS = {"loss": 2.0, "gradient norm": 5.0}  # above the usual peak
_TYPICAL_CHANGES = 6  # A series that is noisy must rise by this many of its own changes from step to step.


class Reading(NamedTuple):
    """What one backward shows. A figure that is not known is NaN."""

    step: int
    figures: dict[str, float]  # by the names in _LEAST_FACTORS
    batch_size: float
    trained: int  # how many parameters require a gradient


class Jump(NamedTuple):
    name: str
    value: float
    greatest: float  # of the recent steps

    def __str__(self) -> str:
        return f"the {self.name} jumped to {self.value:.3g} from at most {self.greatest:.3g}"


class History:
    """The readings of the latest steps."""

    def __init__(self) -> None:
        self._steps: collections.deque[list[Reading]] = collections.deque(maxlen=_WINDOW)
        self._last_jump: int | None = None  # its step

    def jump_in(self, reading: Reading) -> Jump | None:
        """Find a jump. One that goes on from the step before is not new."""
        earlier = [step for step in self._steps if step[0].step < reading.step]
        if len(earlier) < _FEWEST_STEPS or reading.trained != earlier[-1][-1].trained:
            return None
        if self._last_jump is not None and reading.step <= self._last_jump + 1:
            return None
        for name, least_factor in _LEAST_FACTORS.items():
            value = reading.figures[name]
            if not value > least_factor * max(each.figures[name] for each in earlier[-1]):  # Most steps end here.
                continue
            series = _series(earlier, name)
            if len(series) < _FEWEST_STEPS:
                continue
            factor = max(least_factor, math.exp(min(_TYPICAL_CHANGES * np.abs(np.diff(np.log(series))).mean(), 700)))
            if value > _usual_peak(series) * factor * _novelty_of_size(earlier, reading.batch_size):
                return Jump(name, value, max(series[-_LEVEL_STEPS:]))
        return None

    def add(self, reading: Reading, is_jump: bool) -> None:
        """A jump is left out, so that it hides no later one. If it lasts, the next step's reading is the new level."""
        if is_jump:
            self._last_jump = reading.step
        if reading.step == self._last_jump:
            return
        if self._steps and reading.trained != self._steps[-1][-1].trained:  # Layers were frozen or thawed.
            self._steps.clear()
        if self._steps and self._steps[-1][0].step == reading.step:
            self._steps[-1].append(reading)
        else:
            self._steps.append([reading])


def _series(steps: list[list[Reading]], name: str) -> list[float]:
    """Give each step's greatest figure. A loss that can be negative has no scale, and so gives none."""
    known = [[each.figures[name] for each in step if math.isfinite(each.figures[name])] for step in steps]
    if any(value < 0 for values in known for value in values):
        return []
    return [max(values) for values in known if any(values)]


def _usual_peak(series: list[float]) -> float:
    """Give the window's greatest value, scaled to the present level. An early spike may be below the first loss."""
    levels = [statistics.median(series[max(0, end - _LEVEL_STEPS) : end]) for end in range(1, len(series) + 1)]
    rises = [value / level for value, level in zip(series[1:], levels, strict=False)]
    peak = max(levels[-1] * max(rises), *series[-_LEVEL_STEPS:], max(series) / _STEEPEST_FALL)
    return min(peak, max(series))


def _novelty_of_size(steps: list[list[Reading]], size: float) -> float:
    """Give the factor by which a batch is smaller or larger than all others. A mean or a sum may change that much."""
    sizes = [each.batch_size for step in steps for each in step if each.batch_size > 0]
    return max(1.0, min(sizes) / size, size / max(sizes)) if sizes and size > 0 else 1.0
