"""What was seen of one run of a model."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..dumps.calls import Args, Kwargs, RandomState

RETURNED, WRITTEN = "y", "written"  # The paths of a call's results start with one of these.


class Batch(NamedTuple):
    """What a model is called with."""

    args: Args
    kwargs: Kwargs


@dataclass(eq=False)
class Seen:
    """One tensor as it entered or left a module. Complex numbers have a last axis for their two parts."""

    value: Tensor
    in_object: bool = False  # It lies in an object such as a cache, and not in plain tuples, lists and dicts.
    requires_grad: bool = False
    gradient: Tensor | None = None
    cotangent: Tensor | None = None  # The gradient as it went on, which is without that of any padding.


@dataclass(eq=False)
class Crossing:
    """The tensors that enter a module in one call, or those that leave it."""

    time: int  # It counts the crossings of the run.
    tensors: dict[str, Seen] = field(default_factory=dict)  # by path
    plain: dict[str, object] = field(default_factory=dict)  # The numbers, texts and Nones beside them, by path.
    nested: dict[str, object] = field(default_factory=dict)  # All of it as the module has it, by name.
    random_state: RandomState | None = None


@dataclass(eq=False)
class ModuleCall:
    """One call of one module.

    Attributes:
        name: The module's qualified name, which is "" for the model itself.
        kind: Its class's name.
        given: Its arguments, by name.
        made: What it returned, and what it left in its arguments.
        positional: How many of the arguments came by position.
        autocast: The dtype of the autocast that it ran under.
        weight_gradients: What its own code added to each parameter's gradient, by the parameter's qualified name.
    """

    name: str
    kind: str
    given: Crossing
    made: Crossing = field(default_factory=lambda: Crossing(0))
    positional: int = 0
    autocast: torch.dtype | None = None
    weight_gradients: dict[str, Tensor] = field(default_factory=dict)
    children: list["ModuleCall"] = field(default_factory=list)

    def with_descendants(self) -> Iterator["ModuleCall"]:
        """Yield this call and all those within it, in the order in which they began."""
        yield self
        for child in self.children:
            yield from child.with_descendants()

    def relative(self, name: str) -> str:
        """Return a qualified name as this module would spell it."""
        return name.removeprefix(f"{self.name}.")


class Observed(NamedTuple):
    """One run of a model."""

    root: ModuleCall
    # If the model is compiled: what it returned with no hook in the way, by path
    as_compiled: dict[str, Tensor] | None = None
    notes: tuple[str, ...] = ()
