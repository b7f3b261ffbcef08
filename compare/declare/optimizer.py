"""What an op declares if its kernel is an optimizer's constructor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .draw import Draw

Options = dict[str, Any]


@dataclass(frozen=True)
class UpdateRule:
    """What `optimizer_op` declares beyond `Op.reference`, which makes `(init, update)` from the options."""

    defaults: Mapping[str, Any]
    variants: Mapping[str, Callable[..., Any]]
    forms: Mapping[str, Callable[..., Any]]
    matmul_dtype: torch.dtype | None


@dataclass(frozen=True)
class Stepper:
    """For an optimizer that draws random numbers, which the reference must be given. Others take `optimizer_op`.

    `Op.reference` is `(param, grad, state, draws, settings, marks) -> (param, state)`. A state is tensors by name.
    """

    start: Callable[..., list[dict[str, Any]]]  # (params, first gradients, options): the reference's states
    settings: Callable[..., Any]  # (options, lr, dtype): the options as the reference takes them
    read: Callable[..., dict[str, Tensor] | None]  # (optimizer, param): its state, or None if that is opaque
    draws: Callable[..., list[Any] | None]  # (optimizer, step, recorded draws, states, options), or None if unknown
    random_draws: Callable[..., list[Any]]  # (Draw, states, options): independent draws for each parameter
    violations: Callable[[dict[str, Tensor]], list[str]]  # what a state breaks of the properties it must have
    defaults: Mapping[str, Any] = field(default_factory=dict)  # the reference's, for a constructor that lacks an option


class Group(NamedTuple):
    members: Sequence[int]  # positions among the parameters
    options: Options = {}  # noqa: RUF012
    joins_at: int = 0  # the step before which it is added to the optimizer


def uneven(step: int) -> float:
    """A factor on the learning rate. It changes at every step, so that ignoring a scheduler shows at once."""
    return (1.0, 0.5, 0.75)[step % 3]


@dataclass(frozen=True)
class Course:
    """The training that one case puts an optimizer through. The case's `draw` returns these fields by name."""

    params: Sequence[Tensor]  # at the start
    gradients: Callable[[Draw, int], Sequence[Tensor | None]]  # (Draw, step): one for each parameter
    steps: int
    options: dict[str, Any]  # for the constructor
    param_scale: float = 0.25  # the parameters' size, in units of lr
    # If set, no reference takes part: the updates must approach `target(gradients)` to a relative distance of `within`.
    target: Callable[[Any], list[Tensor]] | None = None
    within: float = 0.0
    # Before each step the parameters get new values, since large ones would hide an update in their rounding.
    redrawn: bool = True
    groups: Sequence[Group] = ()  # by default, one
    schedule: Callable[[int], float] = uneven
    retuned: Callable[[int], Options] = lambda step: {}  # other options that a scheduler sets for this step
