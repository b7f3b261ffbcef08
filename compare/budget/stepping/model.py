"""What the oracle of an optimizer needs of a rounding model."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from jax.typing import ArrayLike
from torch import Tensor

from ...declare.optimizer import Options
from ..reference import Arrays
from .reference import StepInputs
from .series import Series

Tree = TypeVar("Tree")


class StepModel(Protocol):
    """It takes the reference through the steps of one parameter, once and in order.

    A step's results are the update and the leaves of the new state, by name.
    """

    device: str  # where the reference runs

    def array(self, x: Tensor | ArrayLike) -> ArrayLike:
        """Convert a value for the reference. A float becomes fp64."""

    def tensor(self, x: ArrayLike, elements: int) -> Tensor:
        """Convert a result for the verdict. `elements` is the size of one run's result."""

    def repeated(self, tree: Tree) -> Tree:
        """Give each noisy run a copy of these arrays, along a new first axis."""

    def unit(self, options: Options) -> float:
        """The parameter's change is its update times this."""

    def start(self, first_grads: Callable[[], Sequence[ArrayLike]]) -> Arrays:
        """The state before the first step. `first_grads` gives the gradients of all the parameters in that step."""

    def own_leaves(self, state: Arrays) -> dict[str, str]:
        """The leaves that belong to this parameter, by the names that a report gives them."""

    def exact(self, inputs: StepInputs, state: Arrays) -> Arrays:
        """The true results of one step."""

    def noisy(self, inputs: StepInputs, state: Arrays, noisy_states: Arrays) -> Arrays:
        """The results of the noisy runs, each from its own state. `state` is the exact one before the step."""

    def series(self, name: str, shape: tuple[int, ...]) -> Series:
        """An empty series that suits this model's noise, for the result of this name."""

    def unmodelled(self) -> list[str]:
        """The primitives whose rounding it can only guess at."""
