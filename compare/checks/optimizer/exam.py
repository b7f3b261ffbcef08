"""The `Exam` of an optimizer."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import torch

from ...declare import Case, Kernel, OptimizerOp
from ...declare.conventions import set_mode
from ...harness.ranks.optimizer import on_ranks
from ...harness.ranks.team import Launch, Team
from ...row import Row
from ..function.ranks import backend_row
from ..trial import Pass
from .convergence import convergence
from .modes import modes
from .resume import resume
from .training import Training
from .trajectory import trajectory
from .trial import OptimizerTrial

_EXERCISED_STEPS = 6  # The cases' rare events happen within so many steps.


class OptimizerExam:
    """One case of an optimizer that steps in this process."""

    def __init__(self, op: OptimizerOp, case: Case, device: str, seed: int) -> None:
        self.trial = OptimizerTrial(op, case, device, seed)

    def checks(self) -> Iterator[tuple[str, Callable[[OptimizerTrial], Iterator[Row]]]]:
        trial = self.trial
        if trial.plan.target:
            yield "convergence", convergence
        else:
            yield "trajectory", trajectory
        if trial.lacks_a_truth:
            return
        if trial.was_built:
            yield "options", OptimizerTrial.lacking_options
        if trial.has_modes and trial.case.checks and not trial.failed:
            yield "modes", modes
        if "determinism" in trial.case.checks and trial.was_built and not trial.failed:
            yield "resume", resume

    def exercise(self) -> None:
        training = Training(self.trial)
        for step in range(min(self.trial.plan.steps, _EXERCISED_STEPS)):
            training.step(step)

    def probe(self) -> None:
        Training(self.trial).step(0)

    def passes(self) -> list[Pass]:
        return [Pass("step", False, self._prepare_step, by_wall_clock=True)]

    def _prepare_step(self, constructor: Kernel) -> Callable[[], object]:
        """Build an optimizer whose parameters have gradients, and return its `step` for the benchmark to time."""
        plan = self.trial.plan
        params = [torch.nn.Parameter(p.clone()) for p in plan.params]
        for p, grad in zip(params, plan.gradients(self.trial.draw("gradients"), 0), strict=True):
            p.grad = grad
        optimizer = constructor(params, **plan.options)
        set_mode(optimizer, training=True)
        return optimizer.step


class ShardedOptimizerExam(OptimizerExam):
    """The same training, with each step taken on the ranks. Their checkpoints are not judged."""

    def __init__(self, op: OptimizerOp, case: Case, device: str, seed: int, launch: Launch) -> None:
        super().__init__(op, dataclasses.replace(case, checks=()), device, seed)
        self._launch = launch

    def checks(self) -> Iterator[tuple[str, Callable[[OptimizerTrial], Iterator[Row]]]]:
        trial = self.trial
        if set(names := trial.case.sharding.placements) != {"params"}:
            raise trial.refuse(f'expected an optimizer\'s `sharding` to place "params" alone, got {list(names)}')
        with contextlib.closing(Team(trial, self._launch)) as team:
            trial.op = dataclasses.replace(trial.op, kernel=on_ranks(trial, team))
            team.start()
            yield from super().checks()
            yield "ranks", functools.partial(backend_row, team=team)
            if not trial.failed:
                team.rest()
