"""Declaring the random numbers that an optimizer draws, so that its reference can be given the same ones."""

import abc
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..errors import BadInput
from .draw import Draw

Distribution = Literal["normal", "uniform"]
# One parameter's random numbers in one step: any tree of tensors, flags and numbers. The reference gets it as `draws`.
Draws: TypeAlias = Any


class RecordedDraw(NamedTuple):
    """What one call of a random function of torch gave, as standard normals or as uniforms from 0 to 1."""

    distribution: Distribution
    values: Tensor


@dataclass(frozen=True)
class Normal:
    """A tensor of standard normals, as `torch.randn` draws it.

    Args:
        shape: The shape in which the reference gets it.

    Example:
        >>> draws = lambda param, options: [compare.Normal(param.shape)]
    """

    shape: Sequence[int] = ()
    distribution: ClassVar[Distribution] = "normal"

    def sample(self, draw: Draw) -> Tensor:
        return draw.normal(*self.shape, dtype=torch.float32)


@dataclass(frozen=True)
class Uniform:
    """A tensor of uniforms from 0 to 1, as `torch.rand` draws it.

    Args:
        shape: The shape in which the reference gets it. By default it is one number, such as a coin.

    Example:
        >>> draws = lambda param, options: [compare.Uniform()]
    """

    shape: Sequence[int] = ()
    distribution: ClassVar[Distribution] = "uniform"

    def sample(self, draw: Draw) -> Tensor:
        return draw.uniform(*self.shape, dtype=torch.float32)


class TakenStep(NamedTuple):
    """A step that an optimizer has just taken. `params`, `stepped` and `options` have an entry for each parameter."""

    optimizer: Optimizer
    number: int  # counted from 0
    params: Sequence[Tensor]
    stepped: Sequence[bool]  # whether the parameter had a gradient
    options: Sequence[Mapping[str, Any]]
    recorded: Sequence[RecordedDraw]  # what the optimizer drew through torch, in order


class Randomness(abc.ABC):
    """How to learn an optimizer's random numbers, where a list of `Normal` and `Uniform` cannot say it.

    Subclass it if parameters share a draw, or if a kernel makes its own numbers from a seed.

    Attributes:
        incidental: Whether the draws only perturb the updates. A step whose draws cannot be matched is judged against
            the reference's spread over draws. Staying within that counts as a pass only if they are incidental.

    Example:
        >>> class Seeded(compare.Randomness):
        ...     def matched(self, step):
        ...         return [step.optimizer.noise_for(p, step.number) for p in step.params]
        ...     def independent(self, step, draw):
        ...         return [draw.normal(*p.shape) for p in step.params]
    """

    incidental = False

    @abc.abstractmethod
    def matched(self, step: TakenStep) -> Sequence[Draws] | None:
        """Return the draws that the optimizer used for each parameter, or None if they cannot be told."""

    @abc.abstractmethod
    def independent(self, step: TakenStep, draw: Draw) -> Sequence[Draws]:
        """Return fresh draws for each parameter, with the structure and the distribution of the matched ones."""


ListDraws = Callable[[Tensor, Mapping[str, Any]], Sequence[Normal | Uniform]]


@dataclass(frozen=True)
class DrawnInOrder(Randomness):
    """Each parameter that has a gradient draws what `listed(param, options)` gives, one parameter after another."""

    listed: ListDraws

    def _wanted(self, step: TakenStep) -> list[Sequence[Normal | Uniform]]:
        wanted: list[Sequence[Normal | Uniform]] = []
        for param, stepped, options in zip(step.params, step.stepped, step.options, strict=True):
            own = self.listed(param, options) if stepped else ()
            if not (isinstance(own, Sequence) and all(isinstance(x, Normal | Uniform) for x in own)):
                raise BadInput(f"expected `draws` to return a list of compare.Normal and compare.Uniform, got {own!r}")
            wanted.append(own)
        return wanted

    def matched(self, step: TakenStep) -> list[tuple[Tensor, ...]] | None:
        """A distribution that is not listed is ignored. Stochastic rounding, for one, may draw uniforms of its own."""
        wanted = self._wanted(step)
        queues = {}
        for distribution in {x.distribution for own in wanted for x in own}:
            sizes = [math.prod(x.shape) for own in wanted for x in own if x.distribution == distribution]
            queues[distribution] = deque(x.values for x in step.recorded if x.distribution == distribution)
            if [values.numel() for values in queues[distribution]] != sizes:
                return None
        return [tuple(queues[x.distribution].popleft().reshape(tuple(x.shape)) for x in own) for own in wanted]

    def independent(self, step: TakenStep, draw: Draw) -> list[tuple[Tensor, ...]]:
        return [tuple(x.sample(draw) for x in own) for own in self._wanted(step)]
