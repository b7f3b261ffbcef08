"""An optimizer against its reference, step by step.

The updates are judged against a reference that keeps its own state, and the optimizer's state only shows the cause of
a failure. If the op can read that state, the check is finer: the reference restarts from it at every step, and each
of its tensors must pass. The reference that keeps its own state then gives the `drift` rows.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...budget.stepping.oracle import Expected, ParameterSteps, TrainingOracle
from ...budget.stepping.reference import EVALUATED, STATE, UPDATE
from ...budget.stepping.series import Outcome, Series
from ...budget.verdict import Verdict
from ...declare.optimizer import ReferenceFactory
from ...declare.space import as_text
from ...errors import BadInput, CannotJudge, describe
from ...harness.failure import KernelFailure
from ...row import Kind, Row
from ..trial import sought
from .causes import cause
from .history import History, ParameterHistory
from .states import matches
from .training import Training
from .trial import OptimizerTrial

_UNMATCHED = "its random draws could not be matched, so the budget includes the reference's spread over draws"
_MOSTLY_BLIND = "in too many steps, rounding alone explains so much that half the truth would pass"
_OWN_COUNT = "it has another accepted form: each parameter counts only the steps in which it has a gradient"


class _Reading(NamedTuple):
    """One way to read what the op asks of an optimizer."""

    reference: ReferenceFactory
    steps: ParameterSteps
    note: str = ""  # what a row says if this is the reading that passes


def _rescaled(values: Tensor, truth: Tensor) -> Tensor:
    """Divide each step's values by the factor that brings them nearest to the truth."""
    along, squares = ((x * truth).flatten(1).sum(1) for x in (values, truth))
    return (values.flatten(1) * (squares / along).nan_to_num(1, 1, 1)[:, None]).view_as(values)


def _judge_read_state(series: Series, tensors: list[Tensor]) -> Outcome:
    for step, x in enumerate(tensors):
        if x.shape != series.shape:
            reason = f"expected shape {list(series.shape)}, got {list(x.shape)}"
            return Outcome(step, Verdict("fail", {"kind": Kind.MALFORMED, "reason": reason}))
    got = torch.stack(tensors)
    return series.judge(got, got.dtype)


class _ParameterCheck:
    """The rows of one parameter, over the steps in which it had a gradient."""

    def __init__(self, trial: OptimizerTrial, oracle: TrainingOracle, parameter: ParameterHistory) -> None:
        self._trial, self._oracle, self._parameter = trial, oracle, parameter
        self._dtype = parameter.inputs[0].param.dtype

    def _row(self, check: str, tensor: str, outcome: Outcome, note: str = "", **fields: object) -> Row:
        step, status, figures = self._parameter.numbers[outcome.step], outcome.verdict.status, outcome.verdict.figures
        reasons = [f"first bad step {step}" if outcome.failed else "", figures["reason"], note]
        randomness = self._trial.op.rule.randomness
        if randomness and not self._parameter.draws_are_matched:
            reasons.append(_UNMATCHED)
            if status == "pass" and not randomness.incidental:  # An optimizer that draws nothing would get this far.
                status, fields["kind"] = "inconclusive", Kind.TOO_NOISY
        if status == "pass" and check == "trajectory" and tensor == UPDATE and outcome.is_mostly_blind:
            status, fields["kind"] = "inconclusive", Kind.TOO_NOISY
            reasons.append(_MOSTLY_BLIND)
        if status != "pass":
            fields["sensitivity"] = None
        if tensor == UPDATE:
            fields["curves"] = outcome.curves
        if self._dtype is not self._trial.case.dtype:  # In a mixed group, an fp32 parameter says nothing about bf16.
            fields["dtype"] = as_text(self._dtype)
        fields["reason"] = "; ".join(filter(None, reasons))
        return self._trial.row(check, f"{self._parameter.name}.{tensor}", status, step=step, **figures | fields)

    def _judge_updates(self, reading: _Reading, restart: bool, of_state: bool) -> tuple[Expected, Outcome]:
        expected = self._oracle.expected(reading.reference, reading.steps, restart=restart, of_state=of_state)
        return expected, expected.update.judge(expected.as_updates(self._parameter.changes), self._dtype)

    def _only_the_reference_breaks(self, expected: Expected, outcome: Outcome) -> bool:
        """Whether the reference is all NaN in the first bad step, as when a ratio of sums over parameters is 0/0."""
        if not (outcome.failed and self._trial.steps_together and expected.update.truth[outcome.step].isnan().all()):
            return False
        return all(change.isfinite().all() for change in self._parameter.changes)

    def _other_readings(self) -> Iterator[_Reading]:
        """What passes too. A coupled reference has one count of steps, where most torch optimizers have one each."""
        op, steps = self._trial.op, self._parameter.steps
        for description, form in op.rule.forms.items():
            yield _Reading(form, steps, f"it has another accepted form: {description}")
        own_steps = [inputs for inputs in steps.inputs if inputs.grad is not None]
        if len(own_steps) < len(steps.inputs) and not self._trial.has_a_torch_reference:
            for reference in (op.reference, *op.rule.forms.values()):
                yield _Reading(reference, steps._replace(inputs=own_steps), _OWN_COUNT)

    def rows(self, explain: bool) -> Iterator[Row]:
        trial, parameter = self._trial, self._parameter
        restart, has_state = parameter.state_is_read, any(parameter.states) or bool(parameter.evaluated)
        reading = _Reading(trial.op.reference, parameter.steps)
        expected, outcome = self._judge_updates(reading, restart, has_state)
        for other in self._other_readings():
            if outcome.failed:
                of_other = self._judge_updates(other, restart, has_state)
                if not of_other[1].failed:
                    (expected, outcome), reading = of_other, other
        if self._only_the_reference_breaks(expected, outcome):
            reason = f"the reference gives NaN at step {parameter.numbers[outcome.step]}, and the optimizer does not"
            verdict = Verdict("inconclusive", {"kind": Kind.TOO_NOISY, "reason": reason})
            yield self._row("trajectory", UPDATE, Outcome(outcome.step, verdict))
            return
        note = reading.note
        evaluated_rows = list(self._evaluated_rows(expected.state.pop(EVALUATED, None)))
        explanation = None
        if outcome.failed and explain:
            explanation = sought(cause, trial, self._oracle, parameter, expected, outcome.step)
        update_row = self._row("trajectory", UPDATE, outcome, note, explanation=explanation)
        unmodelled = expected.unmodelled

        if restart:
            yield update_row
            yield from self._read_state_rows(expected)
            del expected  # For a large parameter, its memory is needed for the next run.
            yield self._row("drift", UPDATE, self._judge_updates(reading, restart=False, of_state=False)[1], note)
        else:
            not_finite = {row.tensor: row for row in self._not_finite_rows(expected)}
            yield from not_finite.values()
            yield from (row for row in self._matched_state_rows(expected, outcome) if row.tensor not in not_finite)
            yield update_row
        yield from evaluated_rows
        yield from trial.no_rule_rows(unmodelled)

    def _evaluated_rows(self, series: Series | None) -> Iterator[Row]:
        if series is not None and self._parameter.evaluated:
            outcome = series.judge(torch.stack(self._parameter.evaluated).double(), self._dtype)
            yield self._row("trajectory", "evaluated", outcome)

    def _read_state_rows(self, expected: Expected) -> Iterator[Row]:
        states = self._parameter.states
        for name in dict.fromkeys(name for state in states for name in state):
            if lacking := [step for step, state in enumerate(states) if name not in state]:
                outcome = Outcome(lacking[0], Verdict("fail", {"kind": Kind.MALFORMED, "reason": "the state lacks it"}))
            else:
                outcome = _judge_read_state(expected.state[STATE + name], [state[name] for state in states])
            yield self._row("trajectory", name, outcome)

    def _not_finite_rows(self, expected: Expected) -> Iterator[Row]:
        """Whatever a state tensor stands for, it must be finite as long as all of the reference's values are."""
        first_bad: dict[str, int] = {}
        for step, state in enumerate(self._parameter.states):
            for name, x in state.items():
                if name not in first_bad and not x.isfinite().all():
                    first_bad[name] = step
        largest, series = torch.finfo(self._dtype).max, (expected.update, *expected.state.values())
        for name, step in first_bad.items():
            if all((each.truth[: step + 1].abs() <= largest).all() for each in series):
                reason = "it is NaN or infinite, although the reference's state is finite"
                verdict = Verdict("fail", {"kind": Kind.NOT_FINITE, "reason": reason})
                yield self._row("trajectory", name, Outcome(step, verdict))

    def _matched_state_rows(self, expected: Expected, of_updates: Outcome) -> Iterator[Row]:
        """A state may be kept in any form, so a tensor that differs fails only if the updates then go wrong."""
        truths = {name: expected.state[name].truth for name in sorted(expected.state)}
        for match in matches(self._parameter.states, truths):
            series = expected.state[match.ours]
            outcome = series.judge(match.values, self._dtype)
            if not outcome.failed:
                yield self._row("trajectory", match.theirs, outcome)
            elif not series.judge(match.values / match.factor, self._dtype).failed:
                reason = f"it is {match.factor:.3g} times the reference's {match.ours} throughout"
                yield self._trial.row("state", f"{self._parameter.name}.{match.theirs}", "info", reason=reason)
            elif of_updates.failed:
                if outcome.step == 0 and of_updates.step > 1:
                    # Its factor may change by step, as that of a moment which is kept corrected does.
                    rescaled = series.judge(_rescaled(match.values, series.truth), self._dtype)
                    if rescaled.failed:
                        outcome = rescaled
                if outcome.step <= of_updates.step:
                    yield self._row("trajectory", match.theirs, outcome, f"it leaves the reference's {match.ours}")


def _idle_rows(trial: OptimizerTrial, parameter: ParameterHistory) -> Iterator[Row]:
    """Judge the steps in which a parameter had no gradient, if there were any."""
    if moves := [step for step, moved in parameter.moved_while_idle.items() if moved]:
        reason = f"first bad step {moves[0]}; it moved although its grad is None"
        yield trial.row("trajectory", parameter.name, "fail", kind=Kind.BROKEN_PROPERTY, reason=reason, step=moves[0])
    elif parameter.moved_while_idle:
        yield trial.row("properties", parameter.name, "pass", reason="it stays while its grad is None")


def _property_rows(trial: OptimizerTrial, history: History) -> Iterator[Row]:
    for parameter in history.parameters:
        if parameter.flaw:
            step, reason = parameter.flaw.step, f"first bad step {parameter.flaw.step}; {parameter.flaw.reason}"
            yield trial.row("properties", parameter.name, "fail", kind=Kind.BROKEN_PROPERTY, reason=reason, step=step)
    stepped = [parameter for parameter in history.parameters if parameter.inputs]
    if trial.op.rule.state_flaws and stepped and all(parameter.state_is_read for parameter in stepped):
        if not any(parameter.flaw for parameter in history.parameters):
            yield trial.row("properties", "state", "pass", reason="they hold at every step")


def _any_failure(rows: list[Row]) -> bool:
    return any(row.status == "fail" for row in rows)


def _judge_training(trial: OptimizerTrial, keep_params: bool) -> list[Row]:
    history = History(trial, keep_params)
    oracle = TrainingOracle(trial, history.first_grads)
    rows: list[Row] = []
    for parameter in history.parameters:
        rows += _idle_rows(trial, parameter)
        if parameter.inputs:
            explain = trial.explains and not trial.failed and not _any_failure(rows)
            rows += _ParameterCheck(trial, oracle, parameter).rows(explain)
    if history.cut_at is not None:
        reason = f"the training ends before step {history.cut_at}, since the parameters grow without bound"
        rows.append(trial.row("trajectory", "", "info", reason=reason))
    return [*rows, *_property_rows(trial, history)]


def _keeps_a_master_copy(trial: OptimizerTrial) -> bool:
    """Whether the optimizer's second step goes on from its first, whatever the parameters were set to in between."""
    ends = []
    for shift in (0, 1):
        training = Training(trial, keep_params=True)
        training.step(0)
        for param in training.params:
            param.data += shift
        training.step(1)
        ends.append(training.params)
    return any(map(torch.equal, *ends))


def _judged(trial: OptimizerTrial) -> list[Row]:
    rows = _judge_training(trial, keep_params=False)
    # An optimizer with master copies never sees the parameters' new values, which is no fault of its own.
    if _any_failure(rows) and trial.plan.redrawn and not trial.op.own_kernel and _keeps_a_master_copy(trial):
        return _judge_training(trial, keep_params=True)
    return rows


def _raised_by_the_reference(trial: OptimizerTrial) -> KernelFailure | None:
    """What a torch reference raises when it is put through the case in the optimizer's place."""
    op = dataclasses.replace(trial.op, kernel=trial.op.reference)
    try:
        training = Training(OptimizerTrial(op, trial.case, trial.device, trial.seed))
        for number in range(trial.plan.steps):
            training.step(number)
    except KernelFailure as failure:
        if failure.is_loud(trial.device):
            return failure
    return None


def trajectory(trial: OptimizerTrial) -> Iterator[Row]:
    """Train with the optimizer, and judge each parameter's steps, unless a torch reference raises on the case."""
    try:
        rows = _judged(trial)
    except (BadInput, CannotJudge):
        raise
    except Exception as error:
        may_be_shared = not isinstance(error, KernelFailure) or error.is_loud(trial.device)
        if not (trial.has_a_torch_reference and may_be_shared and (failure := _raised_by_the_reference(trial))):
            raise
        trial.lacks_a_truth = True
        reason = f"the reference cannot take this case: {describe(failure)}. Leave it out with --where"
        rows = [trial.row("trajectory", "", "unsupported", kind=Kind.UNAVAILABLE, reason=reason, **failure.origin)]
    yield from rows
