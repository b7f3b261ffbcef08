"""A call as slots: one for each tensor that goes in or comes out, with all that the declaration says of it."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from . import tree
from .case import Case, Inputs
from .function_op import Op

Axes = tuple[str, ...]


class Role(enum.Enum):
    INPUT = "input"
    RESULT = "result"
    GRADIENT = "gradient"  # of the input at its path
    COTANGENT = "cotangent"  # of the result at its path


def gradient_label(path: str) -> str:
    """What reports, dumps and declarations call the gradient of an input, or the cotangent of a result."""
    return f"d{path}"


@dataclass(frozen=True)
class Slot:
    path: str
    role: Role
    shape: tuple[int, ...]
    dtype: torch.dtype
    axes: Axes | None
    writable: bool = False  # The kernel may write this input or cotangent in place.
    exact: bool = False  # This result is an integer or a boolean, on either side.
    any_width: bool = False  # No dtype is declared for this integer result, so every width will do.

    @property
    def label(self) -> str:
        return gradient_label(self.path) if self.role in (Role.GRADIENT, Role.COTANGENT) else self.path


class Call:
    """One case's arguments, flattened.

    Attributes:
        arguments: As the case drew them: by name, each a tree.
        tensors: Every tensor in them, by path.
        inputs: A slot for each of those, by path.
        gradients: A slot for each gradient that this case judges, by label.
    """

    def __init__(self, op: Op, case: Case, arguments: Inputs) -> None:
        self._op, self._case = op, case
        self._declared_axes = {**op.axes, **case.axes}
        self.arguments = arguments
        self.tensors = tree.tensors_in(arguments)
        self.inputs = {path: self._input(path, x) for path, x in self.tensors.items()}
        self._all_gradients = {slot.label: slot for slot in map(self._gradient, self._differentiable())}
        self.gradients = {
            label: slot
            for label, slot in self._all_gradients.items()
            if case.gradients and not tree.innermost(slot.path, case.frozen)
        }

    def with_tensors(self, values: Mapping[str, object]) -> Inputs:
        """The arguments with other values in place of some tensors. Each branch that holds a tensor is a new one."""
        return tree.replaced(self.arguments, {**self.tensors, **values})

    def paths_under(self, names: tuple[str, ...]) -> list[str]:
        """The paths of the tensors that these names stand for, in the order of the names."""
        paths = (path for name in names for path in self.tensors if name in tree.branches(path))
        return list(dict.fromkeys(paths))

    def axes(self, label: str) -> Axes | None:
        """Return the axes of the tensor that a report or a stage calls by this name."""
        if slot := self.inputs.get(label) or self._all_gradients.get(label):
            return slot.axes
        cotangents = {gradient_label(name): self._declared_axes.get(name) for name in self._op.outputs}
        return self._declared_axes.get(label) or cotangents.get(label)

    def result(self, path: str, shape: tuple[int, ...], is_float: bool) -> Slot:
        """The slot of a result that the reference gives. A branch's dtype holds for the leaves of its own kind."""
        declared = {
            name: dtype
            for name, dtype in {**self._op.output_dtypes, **self._case.output_dtypes}.items()
            if name == path or dtype.is_floating_point == is_float
        }
        axes = self._axes_at(path, len(shape))
        if name := tree.innermost(path, declared):
            exact = not (is_float and declared[name].is_floating_point)
            return Slot(path, Role.RESULT, shape, declared[name], axes, exact=exact)
        if is_float:
            return Slot(path, Role.RESULT, shape, self._case.dtype, axes)
        return Slot(path, Role.RESULT, shape, torch.int64, axes, exact=True, any_width=True)

    def cotangent(self, result: Slot) -> Slot:
        slot = replace(result, role=Role.COTANGENT)
        return replace(slot, writable=tree.innermost(slot.label, self._op.mutates) is not None)

    def _input(self, path: str, x: Tensor) -> Slot:
        writable = tree.innermost(path, self._op.mutates) is not None
        return Slot(path, Role.INPUT, tuple(x.shape), x.dtype, self._axes_at(path, x.ndim), writable)

    def _differentiable(self) -> list[Slot]:
        """A branch may also hold integers, which have no gradient."""
        slots = (self.inputs[path] for path in self.paths_under(self._op.differentiable))
        return [slot for slot in slots if slot.dtype.is_floating_point]

    def _gradient(self, of: Slot) -> Slot:
        """It has its input's axes, unless it has a declaration of its own that no input can claim."""
        slot = replace(of, role=Role.GRADIENT, writable=False)
        if slot.label in self.inputs:
            return slot
        return replace(slot, axes=self._declared_axes.get(slot.label) or of.axes)

    def _axes_at(self, path: str, ndim: int) -> Axes | None:
        """A branch's axes hold for those of its leaves that have so many."""
        fitting = {name: axes for name, axes in self._declared_axes.items() if name == path or len(axes) == ndim}
        name = tree.innermost(path, fitting)
        return (fitting[name] or None) if name else None
