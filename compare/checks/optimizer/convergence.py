"""On gradients with a known structure, an optimizer's updates must approach a known target. No reference takes part."""

from collections.abc import Iterator

import torch

from ...result import finite
from ...row import Kind, Row
from .training import Training
from .trial import OptimizerTrial


def convergence(trial: OptimizerTrial) -> Iterator[Row]:
    training, within = Training(trial), trial.course.within
    target, distances, lost = trial.course.target, [], []
    assert target is not None
    for t in range(trial.course.steps):
        step = training.step(t)
        lost += [t] * (not all(update.isfinite().all() for update in step.updates))
        pairs = zip(step.updates, target(step.grads), strict=True)
        distances.append(float(torch.stack([(got - ideal).norm() / ideal.norm() for got, ideal in pairs]).max()))
    last = distances[-max(1, len(distances) // 5) :]
    end = sum(last) / len(last)
    kind = None if end <= within else Kind.OVER_BUDGET
    reason = f"the distance from the target went from {distances[0]:.2f} to {end:.2f}; it must end below {within}"
    if lost:
        kind, reason = Kind.NOT_FINITE, f"an update is NaN or infinite at step {lost[0]}"
    yield trial.row(
        "convergence",
        "updates",
        "fail" if kind else "pass",
        kind=kind,
        reason=reason,
        value=finite(end),
        curves={"distance": [finite(x) for x in distances]},
    )
