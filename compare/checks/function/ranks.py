"""The `Exam` of a sharded function: the joined results are judged, and a failure is then traced to its ranks."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ...declare import BaseOp, Case, Inputs, Op
from ...declare.names import check_names
from ...declare.sharding import PARTIAL
from ...harness.poison import same_bits
from ...harness.ranks.function import ShardedCaller
from ...harness.ranks.team import Launch, Team
from ...harness.widening import Observation
from ...row import Kind, Row
from ..trial import Trial
from . import accuracy, determinism, memory
from .exam import FunctionExam
from .trial import FunctionTrial


class ShardedTrial(FunctionTrial):
    team: Team

    @functools.cached_property
    def run(self) -> ShardedCaller:
        return ShardedCaller(self, self.team, self.oracle.outputs, self.oracle.cotangents)

    @property
    def can_widen(self) -> bool:
        return False

    def observe(self, inputs: Inputs | None = None, cotangents: Mapping[str, Tensor] | None = None) -> Observation:
        return self.run.observe(inputs, cotangents)

    def pieces(self, name: str) -> list[Tensor]:
        return [results[name] for results in self.run.pieces]


def _bad_ranks(trial: ShardedTrial, name: str) -> list[int]:
    """The ranks whose piece fails when all the other pieces are right."""
    where, bad = trial.run.of_results[name], []
    if PARTIAL in where.places:  # A term of a sum has no truth to be held to.
        return []
    for rank, piece in enumerate(trial.pieces(name)):
        alone = trial.oracle.truths[name].to(piece.dtype, copy=True)
        where.view(alone, rank).copy_(piece)
        if trial.judge(name, alone, trial.first.results).status == "fail":
            bad.append(rank)
    return bad


def _lacks_a_reduction(trial: ShardedTrial, name: str) -> bool:
    where = trial.run.of_results[name]
    if not where.copies():
        return False
    total = where.join(trial.pieces(name), add_copies=True)
    return trial.judge(name, total, trial.first.results).status == "pass"


def _with_ranks(row: Row, bad: list[int]) -> Row:
    groups = {"rank": bad, **(row.groups or {})}
    return dataclasses.replace(row, reason=f"first bad rank {bad[0]}; {row.reason}", groups=groups) if bad else row


def _laid_to_ranks(check: Callable[[FunctionTrial], Iterator[Row]]) -> Callable[[ShardedTrial], Iterator[Row]]:
    def rows(trial: ShardedTrial) -> Iterator[Row]:
        for row in check(trial):
            if row.status == "fail" and row.tensor in trial.first.results:
                row = _with_ranks(row, _bad_ranks(trial, row.tensor))
                if _lacks_a_reduction(trial, row.tensor):
                    why = "the ranks' copies add up to the truth: a reduction is missing, or it is meant to be Partial"
                    row = dataclasses.replace(row, explanation=why)
            yield row

    return rows


def replicas(trial: ShardedTrial) -> Iterator[Row]:
    """Copies that differ in one bit drift apart in training, so no budget applies."""
    for name in trial.first.results:
        pieces, sets = trial.pieces(name), trial.run.of_results[name].copies()
        pairs = []
        for ranks in sets:
            usual = max(ranks, key=lambda i: sum(same_bits(pieces[i], pieces[j]) for j in ranks))
            pairs += [(i, usual) for i in ranks if not same_bits(pieces[i], pieces[usual])]
        if pairs:
            odd, usual = min(pairs)
            gap = float((pieces[odd].double() - pieces[usual].double()).abs().max())
            reason = f"the copies on ranks {min(odd, usual)} and {max(odd, usual)} differ by up to {gap:.2g}"
            row = trial.row("replicas", name, "fail", kind=Kind.RANKS_DISAGREE, reason=reason)
            yield _with_ranks(row, _bad_ranks(trial, name) or sorted(i for i, _ in pairs))
        elif sets:
            yield trial.row("replicas", name, "pass", reason="its copies have equal bits")


def backend_row(trial: Trial[BaseOp], team: Team) -> Iterator[Row]:
    yield trial.row("ranks", "", "info", reason=f"{trial.case.ranks} on {team.backend}, as a mesh {list(team.shape)}")


class ShardedExam(FunctionExam):
    trial: ShardedTrial

    def __init__(self, op: Op, case: Case, device: str, seed: int, launch: Launch) -> None:
        self.trial, self._launch = ShardedTrial(op, case, device, seed), launch

    def checks(self) -> Iterator[tuple[str, Any]]:
        trial = self.trial
        check_names(trial)
        if trial.case.window:
            raise trial.refuse("a sharded case is judged whole, so it cannot have a `window`")
        trial.team = Team(trial, self._launch)
        with contextlib.closing(trial.team):
            yield "accuracy", _laid_to_ranks(accuracy.outputs)
            if not trial.has_result:
                return
            yield "ranks", functools.partial(backend_row, team=trial.team)
            yield "gradients", _laid_to_ranks(accuracy.gradients)
            yield "replicas", replicas
            yield "memory", memory.memory
            if "determinism" in trial.case.checks and not trial.failed:
                yield "determinism", determinism.determinism
            if not trial.failed:
                trial.team.rest()
