"""The verdict on one tensor over all the steps of a training."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...budget.tiles import Tiling
from ...budget.verdict import Budget, Verdict
from ...result import finite

_BLOCK = 16  # After the first so many steps, the worst of each so many stands for them all.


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

    def at(self, t: int, got: Tensor) -> Outcome:
        budget = Budget(self.truth[t], Tiling(got.shape[1:], None, {}, pooled=True), rounded=True)
        budget.add(self.noisy[t])
        verdict = budget.judge(got[t], dtype=self.dtype)
        if verdict.status == "fail" and (slack := self.slack(t)) is not None:
            verdict = budget.judge(got[t], dtype=self.dtype, slack=slack)
        return Outcome(t, verdict)

    def _variance(self) -> Tensor:
        return (self.noisy - self.truth[:, None]).square().mean(1).reshape(len(self.truth), -1)

    def _outcomes(self, got: Tensor) -> Iterator[Outcome]:
        yield from (self.at(t, got) for t in range(min(_BLOCK, len(got))))
        variance, squared = self._variance(), (got - self.truth).square().reshape(len(got), -1)
        ratios = (squared / (variance + variance.mean(1, keepdim=True))).where(squared != 0, 0).mean(1)
        for start in range(_BLOCK, len(got), _BLOCK):
            worst = self.at(start + int(ratios[start : start + _BLOCK].argmax()), got)
            yield from (self.at(t, got) for t in range(start, worst.step) if worst.failed)
            yield worst

    def judge(self, got: Tensor) -> Outcome:
        outcomes = []
        for outcome in self._outcomes(got):
            if outcome.failed:
                return outcome
            outcomes.append(outcome)
        return max(outcomes, key=lambda x: (x.verdict.status == "pass", x.verdict.severity))

    def curves(self, got: Tensor) -> dict[str, list[float | None]]:
        norms = self.truth.reshape(len(got), -1).norm(dim=1)
        error, spread = (got - self.truth).reshape(len(got), -1).norm(dim=1), self._variance().sum(1).sqrt()
        pairs = (("relative_error", error), ("relative_spread", spread))
        return {name: [finite(x) for x in (values / norms).tolist()] for name, values in pairs}
