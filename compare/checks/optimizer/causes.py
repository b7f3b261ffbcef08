"""Seeking the reason why a parameter's updates fail."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...budget.stepping.oracle import Expected, ParameterSteps, TrainingOracle
from ...declare.optimizer import Options, ReferenceFactory
from ...declare.space import as_text
from .history import ParameterHistory
from .trial import OptimizerTrial

_MOST_STEPS = 50  # Other maths is not tried on a longer training. It shows in the short cases too.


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

    for name, first in trial.for_reference(trial.options).items():
        if ever_differs(name, first):
            yield _OtherMaths(
                f"it ignores the {name} that its group or a scheduler sets", reference, holding({name: first})
            )
    for name, default in trial.defaults.items():
        values = [default, 0.0] if isinstance(default, float) and default else [default]
        for value in values:
            if ever_differs(name, value):
                yield _OtherMaths(f"it acts as if {name} were {as_text(value)}", reference, holding({name: value}))
    for description, variant in rule.variants.items():
        yield _OtherMaths(description, variant, steps)


def cause(
    trial: OptimizerTrial, oracle: TrainingOracle, parameter: ParameterHistory, expected: Expected, first_bad: int
) -> str:
    """Say what explains the failure of a parameter's updates. `first_bad` is a position in its history."""
    series = expected.update
    got = expected.as_updates(parameter.changes).to(series.truth.device)
    dtype = parameter.inputs[0].param.dtype
    if len(got) <= _MOST_STEPS:
        for guess in _guesses(trial, parameter.steps):
            guessed = expected.as_updates(oracle.changes(guess.reference, guess.steps))
            if series.would_pass(got, dtype, guessed.to(got.device)):
                return f"the maths differs: {guess.description}"
    truth = series.truth[first_bad]
    factor = float((got[first_bad] * truth).sum() / truth.square().sum())
    if abs(factor) > 0.01 and not series.judge(got / factor, dtype).failed:
        return f"the maths differs: the update is about {factor:.3g} times the truth"
    if dtype is torch.float32:
        for name, x in parameter.states[first_bad].items():
            if x.numel() > 8 and x.any() and torch.equal(x, x.bfloat16().to(x.dtype)):
                return f"its {name} is rounded to bf16, although the parameter is in fp32"
    return "no rounding or known variant explains it"
