"""On gradients with a known structure, an optimizer's updates must approach a known target. No reference takes part."""

from collections.abc import Iterator

import torch

from ...result import finite
from ...row import Kind, Row
from .training import Training
from .trial import OptimizerTrial


def convergence(trial: OptimizerTrial) -> Iterator[Row]:
    """Judge the mean distance from the target over the last fifth of the training."""
    training, plan = Training(trial), trial.plan
    assert plan.target is not None
    distances, steps_not_finite = [], []
    for number in range(plan.steps):
        step = training.step(number)
        if not all(update.isfinite().all() for update in step.updates):
            steps_not_finite.append(number)
        pairs = zip(step.updates, plan.target(step.grads), strict=True)
        distances.append(float(torch.stack([(got - ideal).norm() / ideal.norm() for got, ideal in pairs]).max()))
    last = distances[-max(1, len(distances) // 5) :]
    end = sum(last) / len(last)
    kind = None if end <= plan.within else Kind.OVER_BUDGET
    reason = f"the distance from the target went from {distances[0]:.2f} to {end:.2f}; it must end below {plan.within}"
    if steps_not_finite:
        kind, reason = Kind.NOT_FINITE, f"an update is NaN or infinite at step {steps_not_finite[0]}"
    yield trial.row(
        "convergence",
        "updates",
        "fail" if kind else "pass",
        kind=kind,
        reason=reason,
        value=finite(end),
        curves={"distance": [finite(x) for x in distances]},
    )
