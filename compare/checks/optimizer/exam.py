"""The `Exam` of an optimizer."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...declare import Case, OptimizerOp
from ...harness.ranks.optimizer import on_ranks
from ...harness.ranks.team import Launch, Team
from ...row import Row
from ..function.ranks import backend_row
from ..trial import Pass
from .convergence import convergence
from .resume import resume
from .training import Training
from .trajectory import trajectory
from .trial import OptimizerTrial
from .updates import updates

_EXERCISED_STEPS = 6  # The cases' rare events fall within these.


class OptimizerExam:
    def __init__(self, op: OptimizerOp, case: Case, device: str, seed: int) -> None:
        self.trial = OptimizerTrial(op, case, device, seed)

    def checks(self) -> Iterator[tuple[str, Callable[[OptimizerTrial], Iterator[Row]]]]:
        trial = self.trial
        if trial.course.target:
            yield "convergence", convergence
        else:
            yield "trajectory", trajectory if trial.follows_draws else updates
        if trial.was_built:
            yield "options", OptimizerTrial.lacking
        if "determinism" in trial.case.checks and trial.was_built and not trial.failed:
            yield "resume", resume

    def exercise(self) -> None:
        training = Training(self.trial)
        for t in range(min(self.trial.course.steps, _EXERCISED_STEPS)):
            training.step(t)

    def probe(self) -> None:
        Training(self.trial).step(0)

    def passes(self) -> list[Pass]:
        return [Pass("step", False, self._step, by_wall_clock=True)]

    def _step(self, constructor: Callable[..., Any]) -> Callable[[], Any]:
        course = self.trial.course
        params = [torch.nn.Parameter(p.clone()) for p in course.params]
        for p, grad in zip(params, course.gradients(self.trial.draw("gradients"), 0), strict=True):
            p.grad = grad
        return constructor(params, **course.options).step


class ShardedOptimizerExam(OptimizerExam):
    """The same course, with each step taken on the ranks. Their checkpoints are not judged."""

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
