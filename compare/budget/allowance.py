"""What one rounding model allows on one case: a budget for each result, and the other side of each near tie."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from . import disk_cache
from .bridge import lent, to_torch
from .exact import Exact
from .models import RoundingModel
from .tiles import Tiling
from .verdict import Budget, Spread, Verdict

_TIE_RUNS = 32
# A sum over many ties can fall further than it did in any of the runs.
TIE_ROOM = 2


class Allowance:
    def __init__(
        self,
        model: RoundingModel,
        truths: Mapping[str, Tensor],
        tiling: Callable[[str], Tiling],
        draws: int,
    ) -> None:
        """A truth that is not floating point must be met exactly."""
        self.model, self._slacks = model, dict[bool, dict[str, Tensor]]()
        self._draws, self._has_runs = draws, False
        self._budgets: dict[str, Budget | Exact] = {
            name: Budget(x, tiling(name), model.level.rounds_results)
            if x.is_floating_point()
            else Exact(x, tiling(name))
            for name, x in truths.items()
        }
        if model.key and disk_cache.is_on() and (digest := model.problem.digest()):
            self._recall_spreads(model.key, digest)
        else:
            self._add_runs()

    def _floats(self) -> Iterator[tuple[str, Budget]]:
        return ((name, budget) for name, budget in self._budgets.items() if isinstance(budget, Budget))

    def _recall_spreads(self, *key: str) -> None:
        """For results of the declared dtypes, an earlier run of the same inputs spares this one the noisy runs."""
        budgets = {name: x for name, x in self._floats() if x.truth.numel()}
        dtypes = dict(self.model.problem.dtypes.results)

        def measure() -> dict[str, Spread]:
            self._add_runs()
            return {name: x.spread(dtypes[name]).to("cpu") for name, x in budgets.items()}

        tiles = [(name, x.tiling.extents, x.truth.device.type) for name, x in budgets.items()]
        for name, spread in disk_cache.value(measure, "spreads", key, self._draws, tiles, torch.__version__).items():
            budgets[name].spreads[dtypes[name]] = spread.to(budgets[name].truth.device)

    def _add_runs(self) -> None:
        for run in () if self._has_runs else self.model.noisy(self._draws):
            with lent({name: run.pop(name) for name, _ in self._floats()}) as tensors:
                for name, budget in self._floats():
                    budget.add(tensors[name][None])
        self._has_runs = True

    def budget(self, name: str, dtype: torch.dtype) -> Budget | Exact:
        """Ready to judge a result that was rounded to `dtype`."""
        if isinstance(budget := self._budgets[name], Budget) and dtype not in budget.spreads:
            self._add_runs()
        return budget

    @property
    def budgets(self) -> dict[str, Budget | Exact]:
        """Ready for every dtype."""
        self._add_runs()
        return self._budgets

    def slack(self, rankings: bool) -> dict[str, Tensor]:
        """How far near ties can move each element, for the results that they move at all."""
        if rankings not in self._slacks:
            most: dict[str, Tensor] = {}
            for run in self.model.tied(_TIE_RUNS, rankings):
                for name, budget in self._floats():
                    moved = (to_torch(run[name]) - budget.truth).abs().nan_to_num(0, 0)
                    most[name] = torch.maximum(moved, most.get(name, moved))
            self._slacks[rankings] = {name: TIE_ROOM * x for name, x in most.items() if x.any()}
        return self._slacks[rankings]

    def judge(
        self, name: str, got: Tensor, origin: Mapping[str, int], dtype: torch.dtype | None, rankings: Callable[[], bool]
    ) -> Verdict:
        """Near ties are looked into only if it fails without them. `rankings` tells whether those count too."""
        budget = self.budget(name, dtype or got.dtype)
        if isinstance(budget, Exact):
            return budget.judge(got, origin, ties=(to_torch(run[name]) for run in self.model.tied(64 * self._draws)))
        verdict = budget.judge(got, origin, dtype)
        if verdict.status == "fail" and (slack := self.slack(rankings()).get(name)) is not None:
            return budget.judge(got, origin, dtype, slack)
        return verdict

    def kept_rankings(self, outputs: Mapping[str, Tensor]) -> bool:
        """Whether these outputs prove that the kernel ranked as the truth does: it would show in them if it had not."""
        if any(self.budget(name, x.dtype).judge(x).status == "fail" for name, x in outputs.items()):
            return False
        working = self.model.level.working
        moved = ((name, x.truth, self.slack(True).get(name)) for name, x in self._floats() if name in outputs)
        return any(not x.is_floating_point() for x in outputs.values()) or any(
            slack is not None
            and self.budget(name, working).judge(truth + slack / TIE_ROOM, dtype=working).status == "fail"
            for name, truth, slack in moved
        )
