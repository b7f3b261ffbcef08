"""The verdict on random results: whether a kernel's calls could be calls of the reference.

Each call is reduced to a few numbers, its **statistics**. A rank test then compares each statistic between the kernel's
calls and the reference's. If both draw from one distribution, that holds whatever the statistic is.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats
import torch
from torch import Tensor

FALSE_ALARMS = 1e-6  # the chance that a correct kernel fails a case
_BLOCKS = 32  # parts of a result that are also judged by themselves
_LEAST_ROUNDING = 2.0**-16  # What fp32 kernels may differ by. Deep ones are far from one ulp.
_ROUNDINGS_IN_A_DEVIATION = 8  # An element that hardly varies counts as varying by so many.
Sample = Mapping[str, Tensor]  # one call's results by label


class Statistic(NamedTuple):
    label: str  # of the result that it is about
    meaning: str  # what is wrong if it differs
    values: Tensor  # one, or one for each block
    slack: Tensor | float  # how far rounding can move them


def _by_block(x: Tensor) -> Tensor:
    """Return the mean of the whole, and then that of each block."""
    return torch.stack([x.mean(), *(block.mean() for block in x.tensor_split(min(_BLOCKS, len(x))))])


class _Standard:
    """One result's mean and deviation by element, from some calls of the reference that serve nothing else."""

    def __init__(self, pilot: Sequence[Tensor], working: torch.dtype) -> None:
        self.is_float = pilot[0].is_floating_point()
        self.pilot = torch.stack([x.flatten() for x in pilot])
        values = self.pilot.double()
        self.is_finite = values.isfinite().all(0)
        values = values.where(self.is_finite, 0)
        self.mean, size = values.mean(0), values.square().mean(0).sqrt()
        eps = max(torch.finfo(working).eps, torch.finfo(pilot[0].dtype).eps, _LEAST_ROUNDING) if self.is_float else 0
        self.rounding = eps * (size + size.mean() / 4)
        self.deviation = values.std(0).maximum(_ROUNDINGS_IN_A_DEVIATION * self.rounding).clamp(min=1e-300)
        if not self.is_float:
            self.deviation = self.deviation.clamp(min=0.1)
        self.blur = self.rounding / self.deviation
        self.sign = torch.where(self.mean < 0, -1.0, 1.0)  # A dropped element then lies below its mean, of either sign.

    def scores(self, x: Tensor) -> Tensor:
        """Return by how many deviations each element lies beyond its mean."""
        scores = (x.flatten().double() - self.mean) / self.deviation * self.sign
        return scores.where(self.is_finite, 0).nan_to_num(1e6, 1e6, -1e6)


def _strongest_echo(scores: Tensor) -> Tensor:
    """Return the largest correlation of the scores with themselves at any shift."""
    spectrum = torch.fft.rfft(scores - scores.mean(), 2 * len(scores))
    return torch.fft.irfft(spectrum.abs().square())[1 : len(scores)].max() / len(scores)


class Statistics:
    """Reduces calls to their statistics.

    Args:
        pilot: Calls of the reference, from which each element's mean and deviation are taken.
        working: The dtype that an honest kernel rounds to.
        weights: The cotangent of each output, and the input of each gradient, by label.
        gradients: The labels of the gradients.
    """

    def __init__(
        self, pilot: Sequence[Sample], working: torch.dtype, weights: Sample, gradients: Sequence[str]
    ) -> None:
        self._standards = {label: _Standard([x[label] for x in pilot], working) for label in pilot[0]}
        self._weights = {
            label: weights[label].flatten().double().nan_to_num(0, 0, 0) for label in pilot[0] if label in weights
        }
        self._gradients = gradients
        self._scales = dict.fromkeys(("", *gradients), 1.0)
        along = [self._along_the_weights(sample) for sample in pilot]
        self._scales = {label: float(torch.stack([x[label] for x in along]).std()) or 1.0 for label in self._scales}

    def _along_the_weights(self, sample: Sample) -> dict[str, Tensor]:
        """Return the change of the loss, under "", and that of its derivative along each input, in deviations.

        These move together only if the backward has the forward's draws.
        """
        changes = {}
        for label, weight in self._weights.items():
            standard = self._standards[label]
            changes[label] = (standard.scores(sample[label]) * standard.deviation * standard.sign * weight).sum()
        loss = sum((x for label, x in changes.items() if label not in self._gradients), torch.zeros(()))
        return {label: (changes[label] if label else loss) / scale for label, scale in self._scales.items()}

    def of(self, first: Sample, second: Sample) -> Iterator[Statistic]:
        """Yield the statistics of two successive calls."""
        for label, standard in self._standards.items():
            scores = torch.stack([standard.scores(first[label]), standard.scores(second[label])])
            blur = _by_block(standard.blur)
            yield Statistic(label, "its mean", _by_block(scores.mean(0)), blur)
            yield Statistic(label, "its variance", _by_block(scores.square().mean(0)), 2 * blur)
            yield Statistic(label, "its skew", _by_block(scores.tanh().mean(0)), blur)
            yield Statistic(label, "how alike successive calls are", _by_block(scores.prod(0)), 2 * blur)
            if scores.shape[1] > 1:
                echo = sum(map(_strongest_echo, scores), torch.zeros(())) / 2
                yield Statistic(label, "how alike its rows or other parts are", echo[None], 2 * blur[0])
                yield Statistic(label, "how its elements move together", scores.mean(1).abs().mean()[None], blur[0])
            both = torch.stack([first[label].flatten(), second[label].flatten()])
            if standard.is_float:
                is_bad = ~both.double().isfinite()
                yield Statistic(label, "how many values are not finite", is_bad.double().mean()[None], 0)
            else:
                shares = torch.stack([(standard.pilot == x).double().mean(0) for x in both])
                equal_pairs = sum(x.unique(return_counts=True)[1].double().square().sum() for x in both)
                yield Statistic(label, "how often its elements are equal", torch.as_tensor(equal_pairs)[None], 0)
                yield Statistic(label, "how usual its values are", _by_block(shares.mean(0)), 0)
                yield Statistic(label, "how many values are unheard of", _by_block((shares == 0).double().mean(0)), 0)
        along = [self._along_the_weights(sample) for sample in (first, second)]
        for label in self._gradients:
            apart = torch.stack([(each[label] - each[""]).abs() for each in along]).mean()
            slack = 4 * float(self._standards[label].blur.mean())
            yield Statistic(label, "how it follows the forward's draws", apart[None], slack)


def differences(
    kernel: Sequence[Sequence[Statistic]], reference: Sequence[Sequence[Statistic]]
) -> dict[str, list[str]]:
    """Return, by label, the meaning of each statistic that differs. Both have the statistics of many pairs of calls."""
    tests = 2 * sum(len(each.values) for each in reference[0])
    found: dict[str, list[str]] = {}
    for of_kernel, of_reference in zip(zip(*kernel, strict=True), zip(*reference, strict=True), strict=True):
        got, expected = (
            torch.stack([each.values for each in side]).cpu().numpy() for side in (of_kernel, of_reference)
        )
        label, meaning, _, slack = of_reference[0]
        slack = np.asarray(torch.as_tensor(slack).cpu()) + 1e-12
        chances = [
            scipy.stats.mannwhitneyu(got + shift, expected, alternative=side, method="asymptotic").pvalue
            for shift, side in ((-slack, "greater"), (slack, "less"))
        ]
        if np.min(chances) < FALSE_ALARMS / tests:
            found.setdefault(label, []).append(meaning)
    return found


def pairs_needed(elements: int) -> int:
    """Return how many pairs of calls to make. With fewer than 50, no difference could be sure enough to fail."""
    return min(1000, max(64, math.ceil(2**14 / max(elements, 1))))
