"""The verdict on one tensor over all the steps of a training."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ...declare import OptimizerOp
from ...declare.drawn import Drawn
from ...result import finite
from ..tiles import Tiling
from ..verdict import TILE_LIMIT, WHOLE_LIMIT, Budget, Verdict
from .reference import STATE

Step = TypeVar("Step")
Curves = dict[str, list[float | None]]
_CURVES = ("relative_error", "relative_spread")
# Half the truth surely fails if the truth is so many spreads large. Chance widens a limit by a factor of 4 at the most.
_SURELY_SHARP = 2 * 4.1 * WHOLE_LIMIT


def axes_of(drawn: Drawn[OptimizerOp], name: str) -> tuple[str, ...] | None:
    """The axes that are declared for the update, or for a tensor of the state."""
    return {**drawn.op.axes, **drawn.case.axes}.get(name.removeprefix(STATE))


class Outcome(NamedTuple):
    """The verdict on the first step that fails, or else on the worst."""

    step: int  # its position in the series
    verdict: Verdict
    curves: Curves | None = None  # figures of all the steps
    # Of the steps whose truth is not zero, in order: whether the budget is narrow enough to fail half the truth
    sharp: Sequence[bool] = ()

    @property
    def failed(self) -> bool:
        return self.verdict.status == "fail"

    @property
    def is_mostly_blind(self) -> bool:
        """Whether half of all the steps, or half of the later ones, are too noisy to tell."""
        return any(2 * sum(steps) <= len(steps) for steps in (self.sharp, _later_half(self.sharp)) if steps)


def _later_half(steps: Sequence[Step]) -> Sequence[Step]:
    """A first step starts from an empty state, so it shows little of an optimizer's maths."""
    return steps[len(steps) // 2 :]


def _either_way(room: float, error: Tensor, truth: Tensor) -> float:
    """The error of scale that fills a budget's `room` even if it first has to undo the error that is there."""
    bias = abs(float((error * truth).nan_to_num(0, 0, 0).sum() / truth.square().nan_to_num(0, 0, 0).sum()))
    return bias + math.hypot(bias, room)


def _with_sensitivity(outcome: Outcome, sensitivity: float) -> Outcome:
    figures = outcome.verdict.figures | {"sensitivity": finite(sensitivity)}
    return outcome._replace(verdict=dataclasses.replace(outcome.verdict, figures=figures))


def _first_failure_or_worst(verdicts: dict[int, Verdict], curves: Curves) -> Outcome:
    """A step that passes counts before one that is too noisy to tell."""
    failures = [step for step, verdict in verdicts.items() if verdict.status == "fail"]
    worst = max(verdicts, key=lambda step: (verdicts[step].status == "pass", verdicts[step].severity))
    step = failures[0] if failures else worst
    return Outcome(step, verdicts[step], curves)


class Series:
    """One tensor's budget at each step. It keeps only the sums of the noisy runs, so the tensor may be large.

    What it judges is the optimizer's tensor at all steps, [steps, *shape], and the dtype that this was rounded to.
    """

    def __init__(self, tiling: Tiling) -> None:
        self._tiling = tiling
        self._truths: list[Tensor] = []
        self._budgets: list[Budget] = []

    def add(self, truth: Tensor, noisy: Tensor) -> None:
        """Add the next step, with its noisy runs [runs, *shape]."""
        self._truths.append(truth)
        self._budgets.append(Budget(truth, self._tiling))
        self._budgets[-1].add(noisy)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tiling.shape

    @functools.cached_property
    def truth(self) -> Tensor:
        """The true values [steps, *shape]. Read it once all the steps are added."""
        return torch.stack(self._truths)

    def judge(self, got: Tensor, dtype: torch.dtype) -> Outcome:
        verdicts = {step: budget.judge(got[step], dtype=dtype) for step, budget in enumerate(self._budgets)}
        curves = {name: [verdict.figures.get(name) for verdict in verdicts.values()] for name in _CURVES}
        outcome = _first_failure_or_worst(verdicts, curves)
        if outcome.verdict.status != "pass":
            return outcome
        moving = [step for step, truth in enumerate(self._truths) if truth.any()]
        outcome = outcome._replace(sharp=[verdicts[step].status == "pass" for step in moving])
        rooms = {step: verdicts[step].figures.get("sensitivity") for step in _later_half(moving)}
        if not (known := {step: room for step, room in rooms.items() if room is not None}):
            return outcome
        step = min(known, key=known.__getitem__)
        truth = self._truths[step]
        return _with_sensitivity(outcome, _either_way(known[step], got[step].to(truth) - truth, truth))

    def would_pass(self, got: Tensor, dtype: torch.dtype, other_truth: Tensor) -> bool:
        """Whether `got` lies as near to other true values as this series' spread allows."""
        return not self.judge(got - other_truth + self.truth, dtype).failed


class Ties(NamedTuple):
    """What near ties, such as a sign's, can do to a tensor. Both functions take the step."""

    possible: Callable[[int], bool]  # whether the reference makes any choice
    slack: Callable[[int], Tensor]  # how far they can move each element, which is dear to find


class EagerSeries(Series):
    """A series whose noisy runs are those of eager code, and include the rounding of the result itself.

    A verdict on such runs is dear, and a training may have thousands of steps. So it keeps the runs, estimates every
    step's verdict at once, and gives a real one only to the steps that may fail and to the worst of the others.
    """

    def __init__(self, tiling: Tiling, ties: Ties | None = None) -> None:
        super().__init__(tiling)
        self._ties = ties
        self._noisy: list[Tensor] = []

    def add(self, truth: Tensor, noisy: Tensor) -> None:
        self._truths.append(truth)
        self._noisy.append(noisy)

    @functools.cached_property
    def _variance(self) -> Tensor:
        return (torch.stack(self._noisy) - self.truth[:, None]).square().mean(1)

    def _budget(self, step: int) -> Budget:
        budget = Budget(self._truths[step], self._tiling, rounded=True)
        budget.add(self._noisy[step])
        return budget

    def _verdict(self, step: int, got: Tensor, dtype: torch.dtype) -> Verdict:
        budget = self._budget(step)
        verdict = budget.judge(got, dtype=dtype)
        if verdict.status == "fail" and self._ties and self._ties.possible(step):
            return budget.judge(got, dtype=dtype, slack=self._ties.slack(step))
        return verdict

    def _sensitivity(self, step: int, got: Tensor, dtype: torch.dtype) -> float | None:
        """Where there are choices, a failure is judged again without the limit on its bias. That limit is then moot."""
        truth = self._truths[step]
        no_slack = torch.zeros_like(truth) if self._ties and self._ties.possible(step) else None
        room = self._budget(step).judge(got, dtype=dtype, slack=no_slack).figures.get("sensitivity")
        return None if room is None else _either_way(room, got - truth, truth)

    def _with_sharpness(
        self, outcome: Outcome, got: Tensor, dtype: torch.dtype, verdicts: dict[int, Verdict]
    ) -> Outcome:
        """Add to a pass which steps are sharp, and the sensitivity of the least noisy of the later ones."""
        signal, spread = (x.reshape(len(x), -1).sum(1) for x in (self.truth.square(), self._variance))
        noise = (spread / signal).sqrt().nan_to_num(math.inf).tolist()

        def is_sharp(step: int) -> bool:
            if step not in verdicts and noise[step] < 1 / _SURELY_SHARP:
                return True
            return (verdicts.get(step) or self._verdict(step, got[step], dtype)).status == "pass"

        sharp = {step: is_sharp(step) for step in (signal != 0).nonzero()[:, 0].tolist()}
        outcome = outcome._replace(sharp=list(sharp.values()))
        if later := [step for step in _later_half(list(sharp)) if sharp[step]]:
            step = min(later, key=noise.__getitem__)
            if (sensitivity := self._sensitivity(step, got[step], dtype)) is not None:
                return _with_sensitivity(outcome, sensitivity)
        return outcome

    def _suspects(self, error: Tensor) -> list[int]:
        """The steps that may be over their budget, and the worst of those at which half the truth would fail."""
        by_tile = [
            self._tiling.sums(x).reshape(len(error), -1)
            for x in (error.square(), self._variance, self.truth.square(), error * self.truth)
        ]
        energy, spread, signal, along = (x.sum(1) for x in by_tile)
        of_tiles = (by_tile[0] / by_tile[1]).where(by_tile[0] != 0, 0).amax(1).sqrt() / TILE_LIMIT
        of_whole = (energy / spread).sqrt() / WHOLE_LIMIT
        of_bias = (along.abs() / (spread * signal).sqrt()).where(along != 0, 0)
        # Each share is at least the one that a verdict would find, since a verdict only widens the limits.
        shares = torch.stack([of_tiles, of_whole, of_bias]).amax(0).where(energy != 0, 0)
        may_fail = (~(shares <= 1)).nonzero()[:, 0].tolist()  # A share that is NaN may fail too.
        half_fails = signal > (4 * WHOLE_LIMIT) ** 2 * spread
        return sorted({*may_fail, int((shares + half_fails).argmax())})

    def _curves(self, error: Tensor) -> Curves:
        norms = self.truth.reshape(len(error), -1).norm(dim=1)
        sizes = (error.reshape(len(error), -1).norm(dim=1), self._variance.reshape(len(error), -1).sum(1).sqrt())
        return {name: list(map(finite, (x / norms).tolist())) for name, x in zip(_CURVES, sizes, strict=True)}

    def judge(self, got: Tensor, dtype: torch.dtype) -> Outcome:
        got = got.cpu()
        error = got - self.truth
        verdicts = {}
        for step in self._suspects(error):
            verdicts[step] = self._verdict(step, got[step], dtype)
            if verdicts[step].status == "fail":
                break
        outcome = _first_failure_or_worst(verdicts, self._curves(error))
        return self._with_sharpness(outcome, got, dtype, verdicts) if outcome.verdict.status == "pass" else outcome

    def would_pass(self, got: Tensor, dtype: torch.dtype, other_truth: Tensor) -> bool:
        moved = EagerSeries(self._tiling)
        for other, truth, noisy in zip(other_truth, self._truths, self._noisy, strict=True):
            moved.add(other, noisy + (other - truth))
        return not moved.judge(got, dtype).failed
