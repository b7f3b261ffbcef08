"""What one rounding model allows on one case: a budget for each result, and the other side of each near tie."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from .bridge import lent, to_torch
from .exact import Exact
from .models import RoundingModel
from .tiles import Tiling
from .verdict import Budget, Verdict

_TIE_RUNS = 32
# A sum over many ties can fall further than it did in any of the runs.
TIE_ROOM = 2


class Allowance:
    def __init__(
        self,
        model: RoundingModel,
        truths: Mapping[str, Tensor],
        tiling: Callable[[str, Sequence[int]], Tiling],
        draws: int,
    ) -> None:
        """A truth that is not floating point must be met exactly."""
        self.model, self._slacks = model, dict[bool, dict[str, Tensor]]()
        self._most_runs = 64 * draws
        self.budgets: dict[str, Budget | Exact] = {
            name: Budget(x, tiling(name, x.shape), model.level.rounds_results)
            if x.is_floating_point()
            else Exact(x, tiling(name, x.shape))
            for name, x in truths.items()
        }
        for run in model.noisy(draws):
            with lent({name: run.pop(name) for name, _ in self._floats()}) as tensors:
                for name, budget in self._floats():
                    budget.add(tensors[name][None])

    def _floats(self) -> Iterator[tuple[str, Budget]]:
        return ((name, budget) for name, budget in self.budgets.items() if isinstance(budget, Budget))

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
        budget = self.budgets[name]
        if isinstance(budget, Exact):
            return budget.judge(got, origin, ties=(to_torch(run[name]) for run in self.model.tied(self._most_runs)))
        verdict = budget.judge(got, origin, dtype)
        if verdict.status == "fail" and (slack := self.slack(rankings()).get(name)) is not None:
            return budget.judge(got, origin, dtype, slack)
        return verdict

    def kept_rankings(self, outputs: Mapping[str, Tensor]) -> bool:
        """Whether these outputs prove that the kernel ranked as the truth does: it would show in them if it had not."""
        if any(self.budgets[name].judge(x).status == "fail" for name, x in outputs.items()):
            return False
        moved = ((budget, self.slack(True).get(name)) for name, budget in self._floats() if name in outputs)
        return any(not x.is_floating_point() for x in outputs.values()) or any(
            slack is not None
            and budget.judge(budget.truth + slack / TIE_ROOM, dtype=self.model.level.working).status == "fail"
            for budget, slack in moved
        )
