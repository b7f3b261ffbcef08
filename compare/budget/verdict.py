"""The verdict: a kernel's error, divided by the error that rounding alone explains.

These constants are the same for every op. docs/verdict.md explains them.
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
_EXPONENT_BITS = 0x7FF << 52  # of fp64


@dataclass(frozen=True)
class Verdict:
    status: Status
    figures: dict[str, Any]  # fields of a Row
    tiles: Tensor | None = None  # the share of its budget that each tile used

    @property
    def severity(self) -> tuple[bool, float]:
        """A key for picking the worst of several. A share that is not finite is past every other."""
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

    def room(self, energy: Tensor, signal: Tensor) -> float:
        """The multiple of the truth that a further error may be. `energy` and `signal` are squared norms by tile."""
        of_tiles = ((self.tiles - energy) / signal).where(signal > 0, math.inf).min()
        return float(torch.minimum(of_tiles, (self.whole - energy.sum()) / signal.sum()).clamp(min=0).sqrt())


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


def ulp(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The step of `dtype` at each value of x, in fp64. A GPU's log2 falls short at some powers of two."""
    info, power_of_two = torch.finfo(dtype), (x.double().view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    return power_of_two.clamp_(min=info.tiny).mul_(info.eps)


def _rounding_variance(truth: Tensor, dtype: torch.dtype) -> Tensor:
    """The variance of a last fp32 operation, which may flush subnormals, and of storing its result in `dtype`.

    Storing in fp8 has none, since `_half_step` takes that rounding out of the error.
    """
    size = truth.abs()
    last = torch.where(size < 2.0**-126, size, size * 2.0**-23).square_()
    if dtype.itemsize == 1:
        return last
    return ulp(size, dtype).div_(math.sqrt(12)).clamp_(max=size).square_().add_(last)


def _half_step(got: Tensor, truth: Tensor, dtype: torch.dtype) -> Tensor:
    """How far towards the truth the values reach that round to `got`. Below a power of two, the steps are half."""
    size = got.abs()
    return ulp(torch.where(truth.abs() < size, size * (1 - 2.0**-20), size), dtype) / 2


def _beyond(x: Tensor, slack: Tensor | None) -> Tensor:
    return x if slack is None else (x.abs() - slack).clamp_(min=0)


class Budget:
    """A tensor's truth, and the spread around it of the noisy runs that are added."""

    def __init__(self, truth: Tensor, tiling: Tiling, rounded: bool = False, copies: Tensor | None = None) -> None:
        """With `rounded`, the noisy runs are eager code's, which have the rounding of the result itself in them.

        `copies` is a mask of the elements that are copied from the inputs. They must be exact, and add no budget.
        """
        self._copies = copies
        self.truth, self.tiling, self._rounded = truth, tiling, rounded
        self._finite = truth.isfinite()
        self._is_all_finite = bool(self._finite.all())
        self.spreads: dict[torch.dtype, Spread] = {}  # those that are known, by the dtype of the result
        self._sum: Tensor | None = None
        self._energies: list[Tensor] = []
        self._biases: list[float] = []

    def add(self, noisy: Tensor) -> None:
        """Add runs [draws, *shape]."""
        squared = (noisy - self.truth).masked_fill_(~self._finite, 0).square_()
        self.spreads.clear()
        self._sum = squared.sum(0) if self._sum is None else self._sum.add_(squared.sum(0))
        self._energies.append(self.tiling.sums(squared))
        del squared  # It may take gigabytes.
        self._biases += [self._bias(run - self.truth) for run in noisy] if self._rounded else []

    def _exact_in(self, dtype: torch.dtype) -> Tensor | None:
        """A mask of the copied elements that `dtype` holds as they are."""
        if self._copies is None:
            return None
        return self._copies & self._finite & (self.truth.to(dtype).double() == self.truth)

    def _budgeted(self, exact: Tensor | None) -> Tensor:
        """The truth, with zeros in place of the elements that are not finite, or that must be exact."""
        if exact is None and self._is_all_finite:
            return self.truth
        return torch.where(self._finite if exact is None else self._finite & ~exact, self.truth, 0)

    def spread(self, dtype: torch.dtype) -> Spread:
        """Steps 1 and 3, which do not depend on the kernel."""
        if dtype not in self.spreads:
            truth = self._budgeted(self._exact_in(dtype))
            variance = self._variance(truth, dtype)
            overflows = variance.sqrt().mul_(WHOLE_LIMIT).add_(truth.abs()) > torch.finfo(dtype).max
            may_overflow = overflows.flatten().nonzero()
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
        spread, limits, may_overflow, _ = self.spread(dtype)
        error, mismatched = self._error(got, may_overflow, dtype)
        error, exact = _beyond(error, slack), self._exact_in(dtype)
        if wrong := int(mismatched.sum()):
            reason = f"{wrong:,} of {got.numel():,} values differ from the reference in being NaN or infinite"
            return self._wrong_elements(mismatched, error, Kind.NOT_FINITE, reason, dtype, origin)
        if exact is not None and (wrong := int((miscopied := exact & (error != 0)).sum())):
            reason = f"{wrong:,} of the {int(exact.sum()):,} values that are only copied or selected have changed"
            return self._wrong_elements(miscopied, error, Kind.NOT_EQUAL, reason, dtype, origin)

        truth = self._budgeted(exact)
        signal, energy = sums(truth.square()), sums(error.square())
        norm = float(signal.sum().sqrt())
        tiles, share = limits.used(energy)
        sensitivity = limits.room(energy, signal) if norm > 0 else 0.0
        if self._rounded and slack is None and norm > 0:
            bias, bias_limit = abs(self._bias(error)), self._bias_limit(signal, dtype)
            share, sensitivity = max(share, bias / bias_limit), min(sensitivity, bias + bias_limit)
        if dtype.itemsize == 1:  # An error shows only once it takes some element to another value.
            sensitivity = max(sensitivity, torch.finfo(dtype).eps / got.numel())
        of_half = signal / 4 if slack is None else sums(_beyond(truth / 2, slack).square())
        status, kind, reason = _decide(share, spread, half_passes=norm > 0 and limits.used(of_half)[1] <= 1)
        figures = {
            "kind": kind,
            "reason": reason or (TOOK_TIES if slack is not None else ""),
            "relative_error": finite(float(energy.sum().sqrt()) / norm) if norm > 0 else None,
            "max_error": finite(float(error.abs().max())),
            "relative_spread": finite(spread / norm) if norm > 0 else None,
            "budget_used": finite(share),
            "worst_tile": self._worst(tiles, origin),
            "sensitivity": finite(sensitivity) if status == "pass" else None,
        }
        return Verdict(status, figures, tiles)

    def _worst(self, tiles: Tensor, origin: Mapping[str, int] | None) -> dict[str, list[int]]:
        return self.tiling.coordinates(int(tiles.nan_to_num(0, math.inf).argmax()), origin or {})

    def _wrong_elements(
        self,
        wrong: Tensor,
        error: Tensor,
        kind: Kind,
        reason: str,
        dtype: torch.dtype,
        origin: Mapping[str, int] | None,
    ) -> Verdict:
        """The failure of a result in which some elements are wrong beyond any budget."""
        sums, spread = self.tiling.sums, self.spread(dtype)
        tiles = torch.where(sums(wrong.double()) > 0, math.inf, spread.limits.used(sums(error.square()))[0])
        norm = float(self._budgeted(self._exact_in(dtype)).norm())
        figures = {
            "kind": kind,
            "reason": reason,
            "relative_error": None,
            "max_error": None if kind is Kind.NOT_FINITE else finite(float(error.abs().max())),
            "relative_spread": finite(spread.norm / norm) if norm > 0 else None,
            "budget_used": None,
            "worst_tile": self._worst(tiles, origin),
        }
        return Verdict("fail", figures, tiles)

    def _variance(self, truth: Tensor, dtype: torch.dtype) -> Tensor:
        """Step 1. What rounding explains, by element: the noisy runs' mean squared error, and the result's own."""
        assert self._sum is not None
        own, noisy = _rounding_variance(truth, dtype), self._sum / sum(map(len, self._energies))
        return noisy.clamp_(min=own) if self._rounded else noisy.add_(own)

    def _error(self, got: Tensor, may_overflow: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Step 2. The error where both sides are finite, and a mask of where they disagree about being so.

        Equal infinities agree, as do NaNs. So does an infinity for a value that the dtype cannot hold.
        """
        truth = self._budgeted(None)
        got = got.detach().to(truth.device).double()
        largest, past = torch.finfo(dtype).max, got * truth == math.inf
        if dtype.itemsize == 1:  # A cast to fp8 may saturate, and most kinds of it have a NaN but no infinity.
            past |= got.isnan() | (got == largest * truth.sign())
        overflow = past & past.new_zeros(past.numel()).index_fill_(0, may_overflow, True).view(past.shape)
        agreed = overflow | (~self._finite & ((got == self.truth) | (got.isnan() & self.truth.isnan())))
        mismatched = ~agreed & ~(self._finite & got.isfinite())
        error = got - truth
        if dtype.itemsize == 1:  # The result must be the rounding of some value that is within the budget.
            error = error.sign() * _beyond(error, _half_step(got, truth, dtype))
        return error.masked_fill_(agreed | mismatched, 0), mismatched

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
        truth = self._budgeted(self._copies)
        return float((torch.where(self._finite, error, 0).mul_(truth)).sum() / truth.square().sum())

    def _chance_bias(self) -> float:
        if not self._biases:
            return 0
        return float(_widening_table(len(self._biases))[0]) * math.sqrt(np.mean(np.square(self._biases)))

    def _bias_limit(self, signal: Tensor, dtype: torch.dtype) -> float:
        """Eager code's many roundings give a wide budget. But they average out over a tensor, unlike a wrong scale.

        So the bias may be as much as one rounded constant or the spread explains, and what chance adds to that.
        """
        spread = self.spread(dtype)
        steady = max(torch.finfo(dtype).eps / 2, float(spread.norm / signal.sum().sqrt()))
        return math.hypot(steady, spread.bias)


def _decide(share: float, spread: float, half_passes: bool) -> tuple[Status, Kind | None, str]:
    """Step 5 fails what is over a limit. Step 6 withholds a pass that half the truth would get too."""
    if share > 1:
        return "fail", Kind.OVER_BUDGET, "the error is over its budget" if spread > 0 else "expected exact zeros"
    if not (math.isfinite(spread) and share <= 1):
        return "inconclusive", Kind.TOO_NOISY, "rounding alone makes the reference overflow"
    if half_passes:
        return "inconclusive", Kind.TOO_NOISY, "rounding alone explains so much that half the truth would pass"
    return "pass", None, ""
