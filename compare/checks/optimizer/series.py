"""The verdict on one tensor over all the steps of a training."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...budget.tiles import Tiling
from ...budget.verdict import TILE_LIMIT, WHOLE_LIMIT, Budget, Verdict
from ...result import finite


class Outcome(NamedTuple):
    step: int  # the first that fails, or else the worst
    verdict: Verdict

    @property
    def failed(self) -> bool:
        return self.verdict.status == "fail"


class Series(NamedTuple):
    truth: Tensor  # [steps, *shape]
    noisy: Tensor  # [steps, draws, *shape]
    dtype: torch.dtype
    slack: Callable[[int], Tensor | None] = lambda t: None

    def around(self, truth: Tensor) -> "Series":
        """The same spread, about other values."""
        return Series(truth, self.noisy + (truth - self.truth)[:, None], self.dtype)

    def _tiling(self, got: Tensor) -> Tiling:
        return Tiling(got.shape[1:], None, {}, pooled=True)

    def at(self, t: int, got: Tensor) -> Outcome:
        budget = Budget(self.truth[t], self._tiling(got), rounded=True)
        budget.add(self.noisy[t])
        verdict = budget.judge(got[t], dtype=self.dtype)
        if verdict.status == "fail" and (slack := self.slack(t)) is not None:
            verdict = budget.judge(got[t], dtype=self.dtype, slack=slack)
        return Outcome(t, verdict)

    def _variance(self) -> Tensor:
        return (self.noisy - self.truth[:, None]).square().mean(1)

    def _shares(self, got: Tensor) -> tuple[Tensor, Tensor]:
        """For all steps at once: at least the share of its budget that each uses, and whether zeros would fail."""
        sums, error = self._tiling(got).sums, got - self.truth
        variance = self._variance()
        energy, spread, signal, along = (
            sums(x).reshape(len(got), -1) for x in (error.square(), variance, self.truth.square(), error * self.truth)
        )
        tiles = (energy / spread).where(energy != 0, 0).amax(1).sqrt() / TILE_LIMIT
        energy, spread, signal, along = (x.sum(1) for x in (energy, spread, signal, along))
        whole, bias = (
            (energy / spread).sqrt() / WHOLE_LIMIT,
            (along.abs() / (spread * signal).sqrt()).where(along != 0, 0),
        )
        return torch.stack([tiles, whole, bias]).amax(0).where(energy != 0, 0), signal > (2 * WHOLE_LIMIT) ** 2 * spread

    def judge(self, got: Tensor) -> Outcome:
        """A verdict is dear, so only the steps that may fail get one, and the worst of those that can tell."""
        shares, telling = self._shares(got)
        outcomes = []
        for t in sorted({*(~(shares <= 1)).nonzero()[:, 0].tolist(), int((shares + telling).argmax())}):
            outcomes.append(self.at(t, got))
            if outcomes[-1].failed:
                return outcomes[-1]
        return max(outcomes, key=lambda x: (x.verdict.status == "pass", x.verdict.severity))

    def curves(self, got: Tensor) -> dict[str, list[float | None]]:
        norms = self.truth.reshape(len(got), -1).norm(dim=1)
        error = (got - self.truth).reshape(len(got), -1).norm(dim=1)
        spread = self._variance().reshape(len(got), -1).sum(1).sqrt()
        pairs = (("relative_error", error), ("relative_spread", spread))
        return {name: [finite(x) for x in (values / norms).tolist()] for name, values in pairs}
