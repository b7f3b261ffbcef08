"""What an op declares if its kernel is an optimizer's constructor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .draw import Draw


@dataclass(frozen=True)
class Stepper:
    """What an optimizer needs beyond `Op.reference`, its JAX step for one parameter. A state is tensors by name."""

    start: Callable[..., list[dict[str, Any]]]  # (params, first gradients, options): the reference's states
    settings: Callable[..., Any]  # (options, lr, dtype): the options as the reference takes them
    read: Callable[..., dict[str, Tensor] | None]  # (optimizer, param): its state, or None if that is opaque
    draws: Callable[..., list[Any] | None]  # (optimizer, step, recorded draws, states, options), or None if unknown
    random_draws: Callable[..., list[Any]]  # (Draw, states, options): independent draws for each parameter
    violations: Callable[[dict[str, Tensor]], list[str]]  # what a state breaks of the properties it must have


@dataclass(frozen=True)
class Course:
    """The training that one case puts an optimizer through. The case's `draw` returns these fields by name."""

    params: Sequence[Tensor]  # They give the shapes and dtypes. Their values are drawn anew at each step.
    gradients: Callable[[Draw, int], list[Tensor]]  # (Draw, step): one for each parameter
    steps: int
    options: dict[str, Any]  # for the constructor; `lr` is required
    param_scale: float = 0.25  # the parameters' size, in units of lr
    # If set, no reference takes part: the updates must approach `target(gradients)` to a relative distance of `within`.
    target: Callable[[list[Tensor]], list[Tensor]] | None = None
    within: float = 0.0
