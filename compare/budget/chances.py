"""The verdict on a sampler's draws, where the chance of each id is known to lie between two bounds.

Each test counts independent events whose chances are bounded. Such a count has lighter tails than a binomial one with
the same mean chance (Hoeffding, 1956), so the binomial's tails give a safe test.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.stats
import torch
from torch import Tensor

from .distributions import FALSE_ALARMS

_SHARES = (0.0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 0.9999)  # of a row's chances, at which its ids are cut in two
_ROUNDING = 1e-4  # how far a chance that is worked out in fp32 may be off, relative to itself
_LEAST_RANDOM = 2.0**-23  # A uniform number in fp32 has no finer steps.


class Counts(NamedTuple):
    """How often some events occurred, and the bounds on their chances. The tensors have one shape."""

    meaning: str  # what is wrong if one occurs too often or too rarely
    seen: Tensor
    trials: int
    least: Tensor
    most: Tensor

    def pooled(self) -> "Counts":
        """The same events, counted together along the first axis."""
        trials = self.trials * len(self.seen)
        return Counts(self.meaning, self.seen.sum(0), trials, self.least.mean(0), self.most.mean(0))

    def rarest(self) -> float:
        """The smallest chance that a correct sampler has of a count as far out as one of these."""
        least = (self.least * (1 - _ROUNDING) - _LEAST_RANDOM).clamp(0, 1)
        most = (self.most * (1 + _ROUNDING) + _LEAST_RANDOM).clamp(0, 1)
        is_high, is_low = self.seen > self.trials * most + 1, self.seen < self.trials * least - 1
        high = scipy.stats.binom.sf(self.seen[is_high].cpu() - 1, self.trials, most[is_high].cpu())
        low = scipy.stats.binom.cdf(self.seen[is_low].cpu(), self.trials, least[is_low].cpu())
        return float(np.concatenate([high, low]).min(initial=1))


class _Event(NamedTuple):
    """That a row's draw is among some of its ids."""

    occurred: Tensor  # [calls, rows]
    least: Tensor  # [rows]
    most: Tensor


class Draws:
    """The ids [calls, rows] that a sampler drew, and the bounds [rows, ids] on their chances."""

    def __init__(self, ids: Tensor, least: Tensor, most: Tensor) -> None:
        self._ids, self._least, self._most = ids.long(), least, most

    def first_impossible(self) -> tuple[int, int] | None:
        """The first row that has drawn an id with no chance, and that id."""
        in_range = self._ids.clamp(0, self._most.shape[1] - 1)
        is_impossible = (in_range != self._ids) | (self._most.gather(1, in_range.T).T == 0)
        return next(((int(row), int(self._ids[call, row])) for row, call in is_impossible.T.nonzero()), None)

    def _among(self, mask: Tensor) -> _Event:
        """What the other ids leave also bounds these. That is all that is known of ids which tie at a cut."""
        least = torch.maximum((self._least * mask).sum(1), 1 - (self._most * ~mask).sum(1))
        most = torch.minimum((self._most * mask).sum(1), 1 - (self._least * ~mask).sum(1))
        return _Event(mask.gather(1, self._ids.T).T, least, most)

    def _cuts(self, order: Tensor) -> dict[float, _Event]:
        """For each share, the event of drawing one of the first ids in this order that make up so much."""
        in_order = self._most.gather(1, order)
        before = torch.empty_like(in_order).scatter_(1, order, in_order.cumsum(1) - in_order)
        return {share: self._among(before <= share * self._most.sum(1, keepdim=True)) for share in _SHARES}

    def _pairs(self) -> Iterator[tuple[str, Tensor, Tensor, slice, slice]]:
        """Yield ways to pair the draws off: what it would show, the rows of each side, and the calls of each."""
        calls, rows = self._ids.shape
        every = torch.arange(rows, device=self._ids.device)
        yield "how alike successive calls are", every, every, slice(0, calls - 1, 2), slice(1, calls, 2)
        for distance in (2**power for power in range((rows - 1).bit_length())):
            first = every[(every // distance % 2 == 0) & (every + distance < rows)]
            yield "how alike its rows are", first, first + distance, slice(None), slice(None)

    def _of_pairs(self, halves: list[_Event]) -> Iterator[Counts]:
        for meaning, rows, other_rows, calls, other_calls in self._pairs():
            is_same = self._ids[calls, rows] == self._ids[other_calls, other_rows]
            least, most = ((x[rows] * x[other_rows]).sum(1).clamp(max=1) for x in (self._least, self._most))
            yield Counts(meaning, is_same.sum(0), len(is_same), least, most).pooled()
            for occurred, *bounds in halves:
                is_same = occurred[calls, rows] == occurred[other_calls, other_rows]
                corners = itertools.product((x[rows] for x in bounds), (x[other_rows] for x in bounds))
                chances = torch.stack([p * q + (1 - p) * (1 - q) for p, q in corners])
                yield Counts(meaning, is_same.sum(0), len(is_same), chances.amin(0), chances.amax(0)).pooled()

    def _counts(self) -> Iterator[Counts]:
        calls, every_id = len(self._ids), torch.arange(self._most.shape[1], device=self._ids.device)
        by_chance = self._cuts(self._most.argsort(dim=1, descending=True, stable=True))
        by_id = self._cuts(every_id.expand_as(self._most))
        last_kept = self._least.where(self._least > 0, torch.inf).argmin(1, keepdim=True)
        events = {
            "how often it draws the likelier ids": list(by_chance.values()),
            "how often it draws the lower ids": list(by_id.values()),
            "how often it draws the ids at the cut": [
                self._among(every_id == last_kept),
                self._among(self._least == 0),
            ],
        }
        seen = torch.zeros_like(self._most, dtype=torch.int64).scatter_add_(
            1, self._ids.T, torch.ones_like(self._ids.T)
        )
        by_row = [Counts("how often it draws some id", seen, calls, self._least, self._most)]
        for meaning, alike in events.items():
            by_row += [Counts(meaning, occurred.sum(0), calls, least, most) for occurred, least, most in alike]
        yield from by_row
        yield from (counts.pooled() for counts in by_row)
        yield from self._of_pairs([by_chance[0.5], by_id[0.5]])

    def departures(self) -> list[str]:
        """What is wrong with the draws, if all are possible. The kinds of test share the chance of a false alarm."""
        counts = list(self._counts())
        wrong = (each for each in counts if each.rarest() < FALSE_ALARMS / (2 * len(counts) * each.seen.numel()))
        return list(dict.fromkeys(each.meaning for each in wrong))
