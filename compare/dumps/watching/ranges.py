"""The usual range of each module's scale, and the first module that has left it.

Measuring every module would cost too much in every step, so only a few steps are *sampled*.
"""

import collections
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..finiteness import floats_in
from .flags import norm, stacked
from .probe import Crossing, Place

_KEPT_SAMPLES = 4
_LONGEST_GAP, _MOST_CALLS = 128, 8  # steps between samples; calls of the model in one sample
# A module must leave its range by the root of the largest departure, within these bounds. Slow drift is not named then.
_LEAST_FACTOR, _MOST_FACTOR = 3.0, 10.0
What = Literal["output", "input", "batch", "gradient", "parameter"]


class Key(NamedTuple):
    """One tensor, as it can be found again in another call of the model."""

    module: str  # whose code made it
    what: What
    detail: Hashable


class Scale(NamedTuple):
    key: Key
    value: float
    position: int  # among the call's crossings
    size: int  # the tensor's elements


class Sample:
    """The scales of some crossings and parameters, still on the device.

    A scale is a root mean square. For a gradient it is the norm over that of the cotangents, so that a loss scale or
    gradient accumulation does not move it.
    """

    def __init__(
        self, name: str, crossings: Sequence[Crossing], cotangents: object, modules: Mapping[nn.Module, str]
    ) -> None:
        self._keys: list[tuple[Key, int, int]] = []  # with the position and the size
        self.scalars: list[Tensor] = []
        counts: collections.Counter[tuple[Place | None, str]] = collections.Counter()
        for position, crossing in enumerate(crossings):
            key = _key_of(crossing, name, counts[crossing.maker, crossing.kind])
            counts[crossing.maker, crossing.kind] += 1
            if key is not None and crossing.norm is not None:
                self._keys.append((key, position, crossing.size))
                self.scalars += [crossing.norm, *crossing.extremes]
        for module, module_name in modules.items():
            for parameter_name, parameter in module.named_parameters(recurse=False):
                for x in floats_in(parameter):
                    self._keys.append((Key(module_name, "parameter", parameter_name), -1, x.numel()))
                    self.scalars += [norm(x)] * 3
        self.scalars.append(torch.linalg.vector_norm(stacked([norm(x) for x in floats_in(cotangents)]).float()))

    def scales(self, values: Sequence[float]) -> list[Scale]:
        """`values` are those of `scalars`."""
        found = []
        for index, (key, position, size) in enumerate(self._keys):
            length, least, greatest = map(float, values[3 * index : 3 * index + 3])
            if greatest <= 0 and least < -6e4:  # It is a mask.
                continue
            if math.isinf(length):  # Its squares have overflowed.
                length = max(-least, greatest)
            divisor = float(values[-1]) if key.what == "gradient" else math.sqrt(size)
            if divisor > 0 and math.isfinite(length / divisor):
                found.append(Scale(key, length / divisor, position, size))
        return found


def _key_of(crossing: Crossing, model_name: str, number: int) -> Key | None:
    """What a parent passes to a child is known by that child, since masks and the like come and go."""
    if crossing.maker is None:
        return Key(model_name, "batch", number)
    if crossing.kind != "input":
        return Key(crossing.maker.module, crossing.kind, (crossing.maker.call_number, number))
    return Key(crossing.maker.module, "input", crossing.readers[0]) if crossing.readers else None


class Departure(NamedTuple):
    """A scale that is outside its usual range."""

    scale: Scale
    least: float
    greatest: float
    factor: float  # by which it is outside

    def __str__(self) -> str:
        key, module = self.scale.key, self.scale.key.module or "the model itself"
        usual = f"{self.least:.3g} to {self.greatest:.3g}"
        if key.what == "batch":
            return f"The batch itself has a scale of {self.scale.value:.3g}, where {usual} is usual."
        if isinstance(key.detail, Place):
            what = f"what it passes to {key.detail.module}"
        else:
            what = f"its {key.detail}" if key.what == "parameter" else f"its {key.what}"
        first = f"The first module whose scale left its usual range is {module}"
        return f"{first}: {what} has {self.scale.value:.3g}, where {usual} is usual."


class _Seen(NamedTuple):
    value: float
    step: int
    batch_size: float


class Ranges:
    """The latest few samples of each scale."""

    def __init__(self) -> None:
        self._seen: dict[Key, collections.deque[_Seen]] = {}
        self._next_step, self._gap, self._calls = 0, 2, 0

    def wants_sample(self, step: int) -> bool:
        """Tell whether to sample a call that begins now."""
        if step < self._next_step:
            return False
        self._calls += 1
        if self._calls >= _MOST_CALLS:
            self.end_sample(step)
        return True

    def end_sample(self, step: int) -> None:
        """A backward has ended. Scales move fastest at the start of a run, so the gaps between samples grow."""
        if self._calls:
            self._next_step, self._gap, self._calls = step + self._gap, min(2 * self._gap, _LONGEST_GAP), 0

    def add(self, scales: Iterable[Scale], step: int, batch_size: float) -> None:
        for scale in scales:
            if scale.value > 0:  # What starts from zero, as an adapter does, has no usual scale yet.
                seen = self._seen.setdefault(scale.key, collections.deque(maxlen=_KEPT_SAMPLES))
                seen.append(_Seen(scale.value, step, batch_size))

    def forget(self, step: int) -> None:
        """Drop the samples of a step that was not usual."""
        for key, seen in self._seen.items():
            self._seen[key] = collections.deque((each for each in seen if each.step != step), _KEPT_SAMPLES)

    def unseen_modules(self, scales: Iterable[Scale]) -> set[str]:
        """Name the modules among these scales whose output no sample has. Compiled code hides its modules."""
        outputs = [scale.key for scale in scales if scale.key.what == "output" and scale.value > 0]
        return {key.module for key in outputs} - {key.module for key in self._seen if key.what == "output"}

    def completed(self, scales: Sequence[Scale], batch_size: float) -> "Ranges":
        """Give a copy in which a rerun of a usual batch stands in for what compiled code has hidden."""
        ranges = Ranges()
        ranges.add(scales, -1, batch_size)
        ranges._seen |= {key: seen for key, seen in self._seen.items() if key.what != "gradient"}
        return ranges

    def departures(self, scales: Iterable[Scale], step: int, batch_size: float) -> list[Departure]:
        """Compare each scale with its samples from before this step. A factor of 1 or less is within the range."""
        found = []
        for scale in scales:
            seen = [each for each in self._seen.get(scale.key, ()) if each.step < step]
            if not seen or (scale.value == 0 and scale.key.what in ("gradient", "batch")):
                continue
            least, greatest = min(each.value for each in seen), max(each.value for each in seen)
            growth, fall = scale.value / greatest, least / scale.value if scale.value else math.inf
            factor = max(growth, fall)
            if (
                scale.key.what == "gradient"
            ):  # It falls as the model learns, and goes with the root of the batch's size.
                factor = max(growth, math.sqrt(fall)) / math.sqrt(min(_ratio(x.batch_size, batch_size) for x in seen))
            factor /= 1 + 4 / math.sqrt(scale.size)  # The scale of a few numbers varies by chance.
            found.append(Departure(scale, least, greatest, factor))
        return found


def _ratio(a: float, b: float) -> float:
    return max(a / b, b / a) if a > 0 and b > 0 else 1.0


def first_departure(departures: Sequence[Departure], unseen: set[str]) -> Departure | None:
    """Pick the first in the order of execution that is far enough out.

    The `unseen` modules were compared with a rerun on the same parameters, so their parameters speak for them.
    """
    first_outputs = {x.scale.key.module: x.scale.position for x in reversed(departures) if x.scale.key.what == "output"}
    candidates = []
    for each in departures:
        key = each.scale.key
        if key.what != "parameter":
            candidates.append(each)
        elif key.module in unseen and key.module in first_outputs and each.factor >= _MOST_FACTOR:
            candidates.append(each._replace(scale=each.scale._replace(position=first_outputs[key.module])))
    largest = max((each.factor for each in candidates), default=1.0)
    needed = min(max(math.sqrt(largest), _LEAST_FACTOR), _MOST_FACTOR)
    return min((each for each in candidates if each.factor >= needed), key=lambda x: x.scale.position, default=None)
