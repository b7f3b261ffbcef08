"""The error from end to end, beside the error that rounding through all the layers explains."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .calls import RETURNED, ModuleCall, Seen
from .masks import spread_over

END_LIMIT = 4.0  # times the error of a run with rounding. The parts' own budgets allow twice their spread.
_NOISY_RUNS = 2
_FEWEST_NUMBERS = 32  # With fewer, chance decides the ratio.
_AT_ONCE = 2**24  # elements
_LEAST_ERROR = 2.0**-22  # of fp32 results

# It runs the reference in fp64, passes each tensor through the function, and returns how many rows rank otherwise.
Run = Callable[[Callable[[Seen, Tensor], Tensor]], int]


class Point(NamedTuple):
    """One tensor on the way through the model. Both errors are relative to the truth, and are a typical token's."""

    label: str
    error: float
    of_rounding: float
    has_few_numbers: bool  # Then chance decides the ratio, so `of_rounding` is at least that of the last layer.

    @property
    def is_explained(self) -> bool:
        return self.error <= END_LIMIT * max(self.of_rounding, _LEAST_ERROR)


class Growth(NamedTuple):
    layers: list[Point]
    ends: list[Point]
    ranked_otherwise: int


def _errors_by_row(x: Tensor, truth: Tensor) -> Tensor:
    x = x.to(truth.device).double()
    is_same = (x == truth) | (x.isnan() & truth.isnan())
    error, truth = (x - truth).masked_fill_(is_same, 0).nan_to_num_(math.inf), truth.nan_to_num(0, 0, 0)
    return (error.norm(dim=1) / truth.norm(dim=1)).nan_to_num(0, math.inf)


def _typical_error(x: Tensor, truth: Tensor, tokens: Tensor | None) -> float:
    """Take the median over the tokens, so that a few whose router falls the other way do not decide it."""
    has_rows = truth.ndim >= 2 and truth.shape[-1] >= _FEWEST_NUMBERS
    width = truth.shape[-1] if has_rows else truth.numel()
    blocks = (each.reshape(-1, width).split(_AT_ONCE // width + 1) for each in (x, truth))
    relative = torch.cat([*map(_errors_by_row, *blocks)])
    if (read := spread_over(tokens, truth.shape)) is not None and read.numel() == relative.numel():
        relative = relative[read.flatten().to(relative.device)]
    return float(relative.sort().values[relative.numel() // 2])


def _returned(call: ModuleCall, shown: set[Seen]) -> dict[str, Seen]:
    return {
        path: seen
        for path, seen in call.made.tensors.items()
        if path.partition(".")[0] == RETURNED
        and seen in shown
        and seen.value.is_floating_point()
        and not seen.in_object
    }


def _layers(root: ModuleCall) -> list[ModuleCall]:
    """Return the outermost modules that are numbered, or else the model's children."""

    def numbered(call: ModuleCall) -> list[ModuleCall]:
        if call.name.rpartition(".")[2].isdigit():
            return [call]
        return [layer for child in call.children for layer in numbered(child)]

    return numbered(root) or root.children


def measure_growth(
    root: ModuleCall,
    shown: set[Seen],
    as_compiled: Mapping[str, Tensor] | None,
    run: Run,
    spreads: Mapping[Seen, float],
    tokens: Tensor | None,
    seed: int,
) -> Growth:
    """Run the reference once as it is, and then with each part's own spread as noise on its results."""
    layers = {seen: call.name for call in _layers(root) for seen in list(_returned(call, shown).values())[:1]}
    ends = {seen: path for path, seen in _returned(root, shown).items()}
    truths: dict[Seen, Tensor] = {}
    of_rounding: dict[Seen, list[float]] = {}

    def keep(seen: Seen, x: Tensor) -> Tensor:
        if seen in layers or seen in ends:
            truths[seen] = x.to(torch.float64, copy=True)
        return x

    def with_noise(seen: Seen, x: Tensor) -> Tensor:
        if spread := spreads.get(seen):
            generator = torch.Generator(x.device).manual_seed(next(seeds))
            x = torch.randn(x.shape, dtype=x.dtype, device=x.device, generator=generator).mul_(spread).add_(1).mul_(x)
        if seen in truths:
            of_rounding.setdefault(seen, []).append(_typical_error(x, truths[seen], tokens))
        return x

    def points(labels: Mapping[Seen, str], values: Mapping[str, Tensor]) -> list[Point]:
        return [
            Point(
                label,
                _typical_error(values.get(label, seen.value), truths[seen], tokens),
                max(of_rounding[seen]),
                seen.value.numel() < _FEWEST_NUMBERS,
            )
            for seen, label in labels.items()
            if seen in of_rounding
        ]

    ranked_otherwise, seeds = run(keep), iter(range(seed % 2**32 << 24, 2**63))
    for _ in range(_NOISY_RUNS):
        run(with_noise)
    on_the_way = points(layers, {})
    least = on_the_way[-1].of_rounding if on_the_way else 0.0
    at_the_end = [
        x._replace(of_rounding=max(x.of_rounding, least)) if x.has_few_numbers else x
        for x in points(ends, as_compiled or {})
    ]
    return Growth(on_the_way, at_the_end, ranked_otherwise)
