"""The verdict: a kernel's error, divided by the error that rounding alone explains.

These constants are the only ones, and they are the same for every op. docs/verdict.md explains them.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.special
import torch
from torch import Tensor

from ..result import finite
from ..row import Kind, Status
from .tiles import Tiling

WHOLE_LIMIT = 2.0  # error / spread over a whole tensor
TILE_LIMIT = 3.0  # and over its worst tile, which is the largest of many
TILE_FLOOR = 0.25  # No tile's spread is below this share of the tensor's average.
CHANCE = 1e-3  # A ratio that rests on few numbers gets the room that chance fills this rarely.
TOOK_TIES = "it passes because near ties may fall either way"


@dataclass(frozen=True)
class Verdict:
    status: Status
    figures: dict[str, Any]  # fields of a Row
    tiles: Tensor | None = None  # the share of its budget that each tile used

    @property
    def severity(self) -> tuple[bool, float]:
        """For picking the worst of several. A share that is not finite is past every other."""
        used = self.figures.get("budget_used", 0.0)
        return self.status == "fail", math.inf if used is None else used


class _Limits(NamedTuple):
    """The most squared error that is allowed."""

    tiles: Tensor
    whole: Tensor

    def used(self, energy: Tensor) -> tuple[Tensor, float]:
        """For a squared error by tile: the share of its limit that each tile uses, and the largest share of any."""
        tiles = torch.where(energy == 0, 0, energy / self.tiles).sqrt()
        whole = torch.where(energy.sum() == 0, 0, energy.sum() / self.whole).sqrt()
        return tiles, float(torch.maximum(tiles.max(), whole))


class Spread(NamedTuple):
    """All that a verdict needs of the noisy runs, for a result of one dtype. Unlike them, it is small."""

    norm: float  # of the whole tensor
    limits: _Limits
    may_overflow: Tensor  # the flat indices of the elements that rounding can take past the dtype's range
    bias: float  # what chance adds to the bias of eager code

    def to(self, device: torch.device | str) -> "Spread":
        limits = _Limits(*(x.to(device) for x in self.limits))
        return self._replace(limits=limits, may_overflow=self.may_overflow.to(device))


@functools.cache
def _widening_table(draws: int) -> np.ndarray:
    """The ratio's quantile for 2^(i/4) independent numbers: its square has an F distribution."""
    freedom = 2.0 ** (np.arange(81) / 4)
    return np.sqrt(scipy.special.fdtri(freedom, draws * freedom, 1 - CHANCE))


def _widening(variance: Tensor, squared: Tensor, energies: Tensor) -> Tensor:
    """The factor for chance. Numbers count as few if a few hold the variance, or if they move together over draws."""
    together = 2 * variance**2 / energies.var(0)
    freedom = torch.minimum((variance**2 / squared).nan_to_num(math.inf), together.nan_to_num(math.inf))
    table = torch.from_numpy(_widening_table(len(energies))).to(variance.device)
    return table[(4 * freedom.clamp(1, 2**20).log2()).long()]


def _rounding_variance(truth: Tensor, dtype: torch.dtype) -> Tensor:
    """Of storing a result in `dtype`, after a last fp32 operation that may flush subnormals."""
    info, size = torch.finfo(dtype), truth.abs()
    ulp = info.eps * torch.exp2(size.log2().floor()).clamp(min=info.tiny)
    last = torch.where(size < 2.0**-126, size, size * 2.0**-23)
    return torch.minimum(size, ulp / math.sqrt(12)).square_() + last.square_()


def _beyond(x: Tensor, slack: Tensor | None) -> Tensor:
    return x if slack is None else (x.abs() - slack).clamp_(min=0)


class Budget:
    """A tensor's truth, and the spread around it of the noisy runs that are added."""

    def __init__(self, truth: Tensor, tiling: Tiling, rounded: bool = False) -> None:
        """With `rounded`, the noisy runs are eager code's, which have the rounding of the result itself in them."""
        self.truth, self.tiling, self._rounded = truth, tiling, rounded
        self._finite = truth.isfinite()
        self.spreads: dict[torch.dtype, Spread] = {}  # those that are known, by the dtype of the result
        self._sum: Tensor | None = None
        self._energies: list[Tensor] = []
        self._biases: list[float] = []

    def add(self, noisy: Tensor) -> None:
        """Add runs [draws, *shape]."""
        squared = torch.where(self._finite, noisy - self.truth, 0).square_()
        self.spreads.clear()
        self._sum = squared.sum(0) if self._sum is None else self._sum.add_(squared.sum(0))
        self._biases += [self._bias(run - self.truth) for run in noisy] if self._rounded else []
        self._energies.append(self.tiling.sums(squared))

    def spread(self, dtype: torch.dtype) -> Spread:
        """Steps 1 and 3, which do not depend on the kernel."""
        if dtype not in self.spreads:
            truth = torch.where(self._finite, self.truth, 0)
            variance = self._variance(truth, dtype)
            may_overflow = (truth.abs() + WHOLE_LIMIT * variance.sqrt() > torch.finfo(dtype).max).flatten().nonzero()
            norm, limits = self._limits(variance, self.tiling.sums(truth.square()))
            self.spreads[dtype] = Spread(norm, limits, may_overflow[:, 0], self._chance_bias())
        return self.spreads[dtype]

    def judge(
        self,
        got: Tensor,
        origin: Mapping[str, int] | None = None,
        dtype: torch.dtype | None = None,
        slack: Tensor | None = None,
    ) -> Verdict:
        """Judge a tensor of the truth's shape.

        `dtype` is what it was rounded to, if that is not its own. `slack` is how far near ties can move each element.
        """
        if got.numel() == 0:
            return Verdict("pass", {"reason": "no elements"})
        sums, dtype = self.tiling.sums, dtype or got.dtype
        truth = torch.where(self._finite, self.truth, 0)
        signal = sums(truth.square())

        spread, limits, may_overflow, _ = self.spread(dtype)
        error, mismatched = self._error(got, truth, may_overflow, dtype)
        error = _beyond(error, slack)
        energy = sums(error.square())
        tiles, share = limits.used(energy)
        if self._rounded and slack is None and (of_bias := self._bias_used(error, signal, dtype)) > share:
            share = of_bias
        wrong = int(mismatched.sum())
        norm = float(signal.sum().sqrt())
        of_zeros = signal if slack is None else sums(_beyond(truth, slack).square())
        status, kind, reason = self._decide(wrong, share, spread, zeros_pass=norm > 0 and limits.used(of_zeros)[1] <= 1)

        if wrong:
            tiles, share = torch.where(sums(mismatched.double()) > 0, math.inf, tiles), math.inf
        figures = {
            "kind": kind,
            "reason": reason or (TOOK_TIES if slack is not None else ""),
            "relative_error": finite(float(energy.sum().sqrt()) / norm) if norm > 0 and not wrong else None,
            "max_error": None if wrong else finite(float(error.abs().max())),
            "relative_spread": finite(spread / norm) if norm > 0 else None,
            "budget_used": finite(share),
            "worst_tile": self.tiling.coordinates(int(tiles.nan_to_num(0, math.inf).argmax()), origin or {}),
        }
        return Verdict(status, figures, tiles)

    def _variance(self, truth: Tensor, dtype: torch.dtype) -> Tensor:
        """Step 1. What rounding explains, by element: the noisy runs' mean squared error, and the result's own."""
        assert self._sum is not None
        noisy, own = self._sum / sum(map(len, self._energies)), _rounding_variance(truth, dtype)
        return torch.maximum(noisy, own) if self._rounded else noisy + own

    def _error(self, got: Tensor, truth: Tensor, may_overflow: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Step 2. The error where both sides are finite, and a mask of where they disagree about being so.

        Equal infinities agree, as do NaNs. So does an infinity for a value that the dtype cannot hold.
        """
        got = got.detach().to(truth.device).double()
        largest, past = torch.finfo(dtype).max, got * truth == math.inf
        if dtype.itemsize == 1:  # A cast to fp8 may saturate, and most kinds of it have a NaN but no infinity.
            past |= got.isnan() | (got == largest * truth.sign())
        overflow = past & past.new_zeros(past.numel()).index_fill_(0, may_overflow, True).view(past.shape)
        agreed = overflow | (~self._finite & ((got == self.truth) | (got.isnan() & self.truth.isnan())))
        mismatched = ~agreed & ~(self._finite & got.isfinite())
        return torch.where(agreed | mismatched, 0, got - truth), mismatched

    def _limits(self, variance: Tensor, signal: Tensor) -> tuple[float, _Limits]:
        """Step 3. The spread of the whole tensor, and the limits that follow from it. Step 4 is `_Limits.used`."""
        spread, sizes = self.tiling.sums(variance), self.tiling.sizes(variance.device)
        total = spread.sum()
        squared, energies = self.tiling.sums((variance / total).square_()), torch.cat(self._energies)
        # A few draws can understate one tile's spread, so it also gets the tensor's relative spread, and a floor.
        floor = torch.maximum(
            signal * (total / signal.sum()).nan_to_num(0, 0), TILE_FLOOR**2 * total * sizes / sizes.sum()
        )
        tiles = TILE_LIMIT * _widening(spread / total, squared, energies / total)
        whole = _widening(total / total, squared.sum(), energies.reshape(len(energies), -1).sum(1) / total)
        return float(total.sqrt()), _Limits(torch.maximum(spread, floor) * tiles**2, total * (WHOLE_LIMIT * whole) ** 2)

    def _bias(self, error: Tensor) -> float:
        """The part of an error that is a multiple of the truth, as that multiple."""
        truth = torch.where(self._finite, self.truth, 0)
        return float((torch.where(self._finite, error, 0) * truth).sum() / truth.square().sum())

    def _chance_bias(self) -> float:
        if not self._biases:
            return 0
        return float(_widening_table(len(self._biases))[0]) * math.sqrt(np.mean(np.square(self._biases)))

    def _bias_used(self, error: Tensor, signal: Tensor, dtype: torch.dtype) -> float:
        """Eager code's many roundings give a wide budget. But they average out over a tensor, unlike a wrong scale.

        So the bias may be as much as one rounded constant or the spread explains, and what chance adds to that.
        """
        spread = self.spread(dtype)
        steady = max(torch.finfo(dtype).eps / 2, float(spread.norm / signal.sum().sqrt()))
        return abs(self._bias(error)) / math.hypot(steady, spread.bias)

    def _decide(self, wrong: int, share: float, spread: float, zeros_pass: bool) -> tuple[Status, Kind | None, str]:
        """Step 5 fails what is over a limit. Step 6 withholds a pass that all zeros would get too."""
        if wrong:
            reason = f"{wrong:,} of {self.truth.numel():,} values differ from the reference in being NaN or infinite"
            return "fail", Kind.NOT_FINITE, reason
        if share > 1:
            return "fail", Kind.OVER_BUDGET, "the error is over its budget" if spread > 0 else "expected exact zeros"
        if not (math.isfinite(spread) and share <= 1):
            return "inconclusive", Kind.TOO_NOISY, "rounding alone makes the reference overflow"
        if zeros_pass:
            return "inconclusive", Kind.TOO_NOISY, "rounding alone explains so much that all zeros would pass"
        return "pass", None, ""
