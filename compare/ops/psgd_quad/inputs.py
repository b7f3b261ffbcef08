"""The trainings that `psgd_quad`'s cases consist of."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_impl.psgd_quad.draws import balance_coin, update_coin

from ...declare import Draw, Inputs
from ..naming import FP32

Shapes = Sequence[tuple[int, ...]]


def _eventful_seed(start: int, steps: int, probability: float) -> int:
    """Find a seed whose early steps balance the first parameter's factors and, if fits can be skipped, skip one."""

    def eventful(seed: int) -> bool:
        fits = [update_coin(seed, step, probability) for step in range(min(steps, 6))]
        balances = any(fits[step] and balance_coin(seed, step, 0) for step in range(1, len(fits)))
        return balances and (probability == 1 or not all(fits))

    if steps < 2 or probability == 0:
        return start
    return next(filter(eventful, itertools.count(start)))


def psgd_inputs(
    shapes: Shapes, steps: int, size: Callable[[int], float] = lambda step: 1.0, last: float = 1.0, **options: Any
) -> Callable[[Draw], Inputs]:
    """Make a case's `draw`. The gradients have a scale of their own along each axis, so there is something to whiten.

    Args:
        shapes: those of the parameters.
        steps: how many steps to take.
        size: the gradients' overall size at each step.
        last: the last parameter's gradients are so many times as large as the others'.
        options: for the constructor.

    Returns:
        A function from a `Draw` to the fields of a `TrainingPlan`.

    Example:
        >>> case = compare.Case("square", psgd_inputs([(8, 8)], 4, momentum=0.7))
    """

    def draw_inputs(draw: Draw) -> Inputs:
        scales = []
        for shape in shapes:
            scale = torch.ones((), device=draw.device)
            for n in shape:
                scale = scale[..., None] * draw.uniform(n, low=0.4, high=1.6, dtype=FP32)
            scales.append(scale)
        scales[-1] = scales[-1] * last

        def gradients(draw: Draw, step: int) -> list[Tensor]:
            return [(draw.normal(*x.shape, dtype=FP32) * x * size(step)).to(draw.dtype) for x in scales]

        probability = options.get("preconditioner_update_probability", 1)
        seed = _eventful_seed(int(draw.integers(high=2**40)), steps, probability)
        params = [draw.normal(*shape) for shape in shapes]
        return {
            "params": params,
            "gradients": gradients,
            "steps": steps,
            "param_scale": min(1.0, size(steps)) / 4,
            "options": {"lr": 0.01, "seed": seed} | options,
        }

    return draw_inputs


def whitening(draw: Draw) -> Inputs:
    """Draw gradients G = A Z B, for white Z and symmetric A and B. The whitened gradient is then Z = A^-1 G B^-1."""
    roots = []
    for n in (12, 12):
        rotation = torch.linalg.qr(draw.normal(n, n, dtype=torch.float64).cpu()).Q
        roots.append((rotation * torch.logspace(-0.7, 0, n, dtype=torch.float64) @ rotation.T).to(draw.device))
    A, B = roots
    seed = int(draw.integers(high=2**40))
    return {
        "params": [draw.normal(12, 12)],
        "gradients": lambda draw, step: [(A @ draw.normal(12, 12, dtype=torch.float64) @ B).to(draw.dtype)],
        "target": lambda grads: [A.inverse() @ grads[0].double() @ B.inverse()],
        "steps": 200,
        # One 12 x 12 sample a step leaves about 0.16, from a start near 0.8.
        "within": 0.3,
        "options": {"lr": 0.01, "momentum": 0.0, "update_preconditioner_first": False, "seed": seed},
    }
