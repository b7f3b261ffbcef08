"""What one rounding model allows on one case: a budget for each result, and the other side of each near tie."""

from collections.abc import Callable, Collection, Iterator, Mapping

import torch
from torch import Tensor

from . import disk_cache
from .bridge import lent, to_torch
from .choice import RankedScores
from .exact import Exact
from .models import RoundingModel
from .tiles import Tiling
from .verdict import Budget, Spread, Verdict

_TIE_RUNS, _INTEGER_TIE_RUNS_PER_NOISY_RUN = 32, 64
# A sum over many ties can fall further than it did in any of the runs.
TIE_ROOM = 2
_FP32_UNDERFLOW = 2.0**-126
_FP64_OF_FP32 = 2.0**-26  # The truth's own rounding is 2^-29 of what the same steps have in fp32.
_TRULY_ZERO = "it is zero in exact maths, and the kernel is within rounding of that"


class Allowance:
    """The budgets of all the results at one level.

    Args:
        model: The rounding model.
        truths: By label. One that is not floating point must be met exactly.
        tiling: A function from a label to that result's tiles.
        noisy_runs: How many runs measure the spread.
        copies: For the results that may hold copies of the inputs, a mask of those.
        unordered: The labels of the results whose rows are sets.
    """

    def __init__(
        self,
        model: RoundingModel,
        truths: Mapping[str, Tensor],
        tiling: Callable[[str], Tiling],
        noisy_runs: int,
        copies: Mapping[str, Tensor],
        unordered: Collection[str],
    ) -> None:
        self.model, self._noisy_runs, self._unordered = model, noisy_runs, unordered
        self._has_runs = False
        self._slacks: dict[bool, dict[str, Tensor]] = {}
        self._reaches: dict[str, Tensor] = {}
        self._budgets: dict[str, Budget | Exact] = {}
        for label, truth in truths.items():
            if truth.is_floating_point():
                self._budgets[label] = Budget(truth, tiling(label), model.level.rounds_results, copies.get(label))
            else:
                self._budgets[label] = Exact(truth, tiling(label), label in unordered)
        if model.key and disk_cache.is_on() and (digest := model.problem.digest()):
            self._recall_spreads(model.key, digest)
        else:
            self._add_runs()

    def _floats(self) -> Iterator[tuple[str, Budget]]:
        return ((label, budget) for label, budget in self._budgets.items() if isinstance(budget, Budget))

    def _recall_spreads(self, *key: str) -> None:
        """For results of the declared dtypes, an earlier run of the same inputs spares this one the noisy runs."""
        budgets = {label: budget for label, budget in self._floats() if budget.truth.numel()}
        dtypes = dict(self.model.problem.dtypes.results)

        def measure() -> dict[str, Spread]:
            self._add_runs()
            return {label: budget.spread(dtypes[label]).to("cpu") for label, budget in budgets.items()}

        tiles = [(label, budget.tiling.extents, budget.truth.device.type) for label, budget in budgets.items()]
        spreads = disk_cache.value(measure, "spreads", key, self._noisy_runs, tiles, torch.__version__)
        for label, spread in spreads.items():
            budgets[label].spreads[dtypes[label]] = spread.to(budgets[label].truth.device)

    def _add_runs(self) -> None:
        if self._has_runs:
            return
        for run in self.model.noisy(self._noisy_runs):
            with lent({label: run.pop(label) for label, _ in self._floats()}) as tensors:
                for label, budget in self._floats():
                    budget.add(tensors[label][None])
        self._has_runs = True

    def budget(self, label: str, dtype: torch.dtype) -> Budget | Exact:
        """One result's budget, ready to judge a tensor that was rounded to `dtype`."""
        if isinstance(budget := self._budgets[label], Budget) and dtype not in budget.spreads:
            self._add_runs()
        return budget

    @property
    def budgets(self) -> dict[str, Budget | Exact]:
        """Every result's budget, ready for every dtype."""
        self._add_runs()
        return self._budgets

    def slack(self, rankings: bool) -> dict[str, Tensor]:
        """How far near ties can move each element, for the results that they move at all."""
        if rankings not in self._slacks:
            most: dict[str, Tensor] = {}
            for run in self.model.tied(_TIE_RUNS, rankings):
                for label, budget in self._floats():
                    moved = (to_torch(run[label]) - budget.truth).abs().nan_to_num(0, 0)
                    most[label] = torch.maximum(moved, most.get(label, moved))
            dtypes = dict(self.model.problem.dtypes.results)
            self._slacks[rankings] = {  # In fp8, a tie is between two neighbours and no more.
                label: moved if dtypes[label].itemsize == 1 else TIE_ROOM * moved
                for label, moved in most.items()
                if moved.any()
            }
        return self._slacks[rankings]

    def _reach(self, label: str) -> Tensor:
        """How far rounding can move each of the scores behind a result of ids. A computed one may also underflow."""
        if not self._reaches:
            for run in self.model.scores(_TIE_RUNS):
                for each, scores in run.items():
                    moved = (to_torch(scores.noisy) - to_torch(scores.exact)).abs().nan_to_num(0, 0)
                    moved = torch.where(moved > 0, moved + _FP32_UNDERFLOW, 0)
                    self._reaches[each] = torch.maximum(moved, self._reaches.get(each, moved))
        return self._reaches[label]

    def judge_integers(
        self, label: str, got: Tensor, origin: Mapping[str, int], ranked: RankedScores | None = None
    ) -> Verdict:
        """`ranked` has the scores behind them, if they are the ids of a ranking."""
        exact = self._budgets[label]
        assert isinstance(exact, Exact)
        choice = ranked.judge(got, self._reach(label), label in self._unordered) if ranked else None
        # The scores settle this ranking's own near ties, so the runs need only show those of an earlier choice.
        runs = _TIE_RUNS if choice else _INTEGER_TIE_RUNS_PER_NOISY_RUN * self._noisy_runs
        ties = (to_torch(run[label]) for run in self.model.tied(runs))
        return exact.judge(got, origin, ties=ties, choice=choice)

    def judge_floats(
        self, label: str, got: Tensor, origin: Mapping[str, int], dtype: torch.dtype, slack: Callable[[], Tensor | None]
    ) -> Verdict:
        """`slack` gives how far near ties can move each element. It is asked only if the result fails without that."""
        budget = self.budget(label, dtype)
        assert isinstance(budget, Budget)
        verdict = budget.judge(got, origin, dtype)
        if verdict.status == "fail" and (room := slack()) is not None:
            return budget.judge(got, origin, dtype, room)
        if verdict.status == "inconclusive" and self._is_zero_in_exact_maths(budget, dtype):
            figures = {"kind": None, "reason": _TRULY_ZERO, "relative_error": None, "relative_spread": None}
            return Verdict("pass", verdict.figures | figures, verdict.tiles)
        return verdict

    def _is_zero_in_exact_maths(self, budget: Budget, dtype: torch.dtype) -> bool:
        """Whether the truth is only fp64's own rounding, as the gradient of the bias on attention's keys is.

        A reference that rounding merely blows up is told from that by its spread, which dwarfs the other results too.
        """
        spread = budget.spread(dtype).norm
        largest = max(float(each.truth.nan_to_num(0, 0, 0).norm()) for _, each in self._floats())
        return float(budget.truth.norm()) <= _FP64_OF_FP32 * spread and spread <= largest / 16

    def _shows_near_ties(self, label: str) -> bool:
        """Whether any near tie changes this result of integers."""
        return any((to_torch(run[label]) != self._budgets[label].truth).any() for run in self.model.tied(_TIE_RUNS))

    def kept_rankings(self, outputs: Mapping[str, Tensor]) -> bool:
        """Whether these outputs prove that the kernel ranked as the truth does: it would show in them if it had not."""
        if any(self.budget(label, x.dtype).judge(x).status == "fail" for label, x in outputs.items()):
            return False
        integers = [label for label, x in outputs.items() if not x.is_floating_point()]
        if any(self._shows_near_ties(label) for label in integers):  # A count of steps, say, shows no ranking.
            return True
        working, slacks = self.model.level.working, self.slack(rankings=True)
        ranked_otherwise = {
            label: self._budgets[label].truth + slacks[label] / TIE_ROOM for label in outputs.keys() & slacks
        }
        return any(
            self.budget(label, working).judge(x, dtype=working).status == "fail"
            for label, x in ranked_otherwise.items()
        )
