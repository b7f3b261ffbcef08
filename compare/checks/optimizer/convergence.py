"""On gradients with a known structure, an optimizer's updates must approach a known target. No reference takes part.

The case gives `target`, from a step's gradients to its ideal updates, and `within`, the relative distance that the
sampling noise of its own gradients leaves.
"""

from collections.abc import Iterator

from ...result import Row, finite
from ..trial import Trial
from .training import Training


def convergence(trial: Trial) -> Iterator[Row]:
    training, within = Training(trial), trial.inputs["within"]
    distances = []
    for t in range(trial.inputs["steps"]):
        step = training.step(t)
        pairs = zip(step.updates, trial.inputs["target"](step.grads), strict=True)
        distances.append(max(float((got - ideal).norm() / ideal.norm()) for got, ideal in pairs))
    last = distances[-max(1, len(distances) // 5) :]
    end = sum(last) / len(last)
    yield trial.row(
        "convergence",
        "updates",
        "pass" if end <= within else "fail",
        reason=f"the distance from the target went from {distances[0]:.2f} to {end:.2f}; it must end below {within}",
        value=finite(end),
        curves={"distance": [finite(x) for x in distances]},
    )
