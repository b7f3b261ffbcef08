"""Seeking the reason why a parameter's updates fail."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...budget.stepping.oracle import Expected, ParameterSteps, TrainingOracle
from ...declare.optimizer import Options, ReferenceFactory
from ...declare.space import as_text
from .history import ParameterHistory
from .trial import OptimizerTrial

_MOST_STEPS = 50  # Other maths is not tried on a longer training. It shows in the short cases too.
_FEWEST_VALUES = 8  # A tensor with no more distinct values may fit into bf16 by its nature, as signs and masks do.
_SIZE_FITS = 2.5  # An error is of a rounding's size if it is within this factor of it.
_SYSTEMATIC = 0.5  # An error is systematic if its cosine with the truth is above this.
_MUCH_NEARER = 5  # A variant is named on unknown draws if it is so many times nearer than the reference.
_UNEXPLAINED = "no rounding or known variant explains it"


class _OtherMaths(NamedTuple):
    """A guess at what the optimizer computes."""

    description: str
    reference: ReferenceFactory
    steps: ParameterSteps


def _guesses(trial: OptimizerTrial, steps: ParameterSteps) -> Iterator[_OtherMaths]:
    reference, rule = trial.op.reference, trial.op.rule

    def holding(options: Options) -> ParameterSteps:
        return steps._replace(inputs=[inputs._replace(options=inputs.options | options) for inputs in steps.inputs])

    def ever_differs(name: str, value: object) -> bool:
        return name not in rule.not_for_update and any(inputs.options[name] != value for inputs in steps.inputs)

    changed = {name: x for name, x in trial.for_reference(trial.options).items() if ever_differs(name, x)}
    of_the_group = steps.inputs[0].options
    if not_kept := {name: x for name, x in changed.items() if not trial.keeps(name, of_the_group[name])}:
        description = (
            f"it ignores the {' and '.join(not_kept)} that its group sets, and keeps no such option in its groups. "
            "If one value for all groups is meant, fix it with --where NAME=VALUE"
        )
        yield _OtherMaths(description, reference, holding(not_kept))
    for name, first in changed.items():
        description = f"it ignores the {name} that its group or a scheduler sets"
        yield _OtherMaths(description, reference, holding({name: first}))
    for name, default in trial.defaults.items():
        values = [default, 0.0] if isinstance(default, float) and default else [default]
        for value in values:
            if ever_differs(name, value):
                yield _OtherMaths(f"it acts as if {name} were {as_text(value)}", reference, holding({name: value}))


def _held_in_bf16(parameter: ParameterHistory, step: int) -> str | None:
    """The name of a state tensor that has no more bits than bf16, although its parameter has."""
    if parameter.inputs[0].param.dtype is torch.float32:
        for name, x in parameter.states[step].items():
            if torch.equal(x, x.bfloat16().to(x.dtype)) and len(x.unique()) > _FEWEST_VALUES:
                return name
    return None


def _weighed_against_rounding(name: str, got: Tensor, truth: Tensor, rounded: Tensor) -> str:
    """Say whether a state in bf16 explains the updates `got`. `rounded` are those of a reference with such a state."""
    error = got - truth
    size = float(error.norm() / (rounded - truth).norm())
    if not size < _SIZE_FITS:
        return f"the maths differs: the error is too large to come from keeping {name} in bf16"
    if (error * truth).sum().abs() > _SYSTEMATIC * error.norm() * truth.norm():
        return (
            f"its cause cannot be told: it keeps {name} in bf16, but the error is systematic, so the maths may differ"
        )
    if size < 1 / _SIZE_FITS**2:  # It may round only some of its state.
        return _UNEXPLAINED
    return f"its {name} is rounded to bf16, although the parameter is in fp32"


def _nearest_variant(got: Tensor, truth: Tensor, of_variants: dict[str, Tensor]) -> str | None:
    """A variant may draw numbers that the reference does not, and so miss the budget. It is still far nearer."""
    distances = {said: float((got - updates).norm().nan_to_num(math.inf)) for said, updates in of_variants.items()}
    nearest = min(distances, key=distances.__getitem__, default=None)
    if nearest is None or not _MUCH_NEARER * distances[nearest] < float((got - truth).norm()):
        return None
    return f"the maths differs: most likely {nearest}"


def cause(
    trial: OptimizerTrial, oracle: TrainingOracle, parameter: ParameterHistory, expected: Expected, first_bad: int
) -> str | None:
    """Say what explains the failure of a parameter's updates. `first_bad` is a position in its history.

    If its draws are not known, only the op's variants are tried: other maths may be why it draws otherwise.
    """
    series = expected.update
    got = expected.as_updates(parameter.changes).to(series.truth.device)
    dtype = parameter.inputs[0].param.dtype

    def updates_of(reference: ReferenceFactory, steps: ParameterSteps) -> Tensor:
        return expected.as_updates(oracle.changes(reference, steps)).to(got.device)

    of_variants = {}
    if len(got) <= _MOST_STEPS:
        if parameter.draws_are_matched:
            for guess in _guesses(trial, parameter.steps):
                if series.would_pass(got, dtype, updates_of(guess.reference, guess.steps)):
                    return f"the maths differs: {guess.description}"
        of_variants = {said: updates_of(variant, parameter.steps) for said, variant in trial.op.rule.variants.items()}
    if fitting := [said for said, updates in of_variants.items() if series.would_pass(got, dtype, updates)]:
        return f"the maths differs: {'; or '.join(fitting)}"
    if not parameter.draws_are_matched:
        return _nearest_variant(got, series.truth, of_variants)
    truth = series.truth[first_bad]
    factor = float((got[first_bad] * truth).sum() / truth.square().sum())
    if abs(factor) > 0.01 and not series.judge(got / factor, dtype).failed:
        return f"the maths differs: the update is about {factor:.3g} times the truth"
    if got.isfinite().all() and (name := _held_in_bf16(parameter, first_bad)):
        rounded = expected.as_updates(oracle.changes(trial.op.reference, parameter.steps, torch.bfloat16))
        return _weighed_against_rounding(name, got, series.truth, rounded.to(got.device))
    return _UNEXPLAINED
