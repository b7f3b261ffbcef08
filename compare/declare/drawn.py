"""One case of one op, drawn at one seed on one device."""

import functools
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..errors import BadInput
from ..row import Row, Status
from . import tree
from .aliases import moved_to
from .base_op import BaseOp
from .case import Case, Inputs
from .draw import Draw
from .function_op import Op
from .slots import Axes, Call, Slot
from .space import as_text

OpKind = TypeVar("OpKind", bound=BaseOp, covariant=True)
_FEW_ELEMENTS = 2**15


class Drawn(Generic[OpKind]):
    """A case's inputs, and where they are judged. Both the kernel's side and the reference's side read it."""

    def __init__(self, op: OpKind, case: Case, device: str, seed: int) -> None:
        self.op, self.case, self.device, self.seed = op, case, device, seed
        self.fatal_failure: Exception | None = None  # of a call of the kernel that left the GPU unusable

    @property
    def on_tensor_cores(self) -> bool:
        """Whether the results that are judged may have been computed on a GPU."""
        return self.device != "cpu"

    @functools.cached_property
    def judged_on(self) -> str:
        """Where the reference runs and the errors are summed.

        For small inputs that is the host. JAX compiles faster for it, and each of the judge's many waits for a GPU
        would last until the other workers had had their turn on it.
        """
        elements = sum(x.numel() for x in tree.tensors_in(self.inputs).values())
        return "cpu" if elements <= _FEW_ELEMENTS else self.device

    def draw(self, purpose: str) -> Draw:
        """A source of random tensors. Each purpose has a stream of its own."""
        draw = Draw(self.seed, f"{self.case.name} {purpose}", self.case.dtype, self.device, self.case.gpu_gib > 0)
        draw.ranks = self.case.ranks or 1
        return draw

    def row(self, check: str, tensor: str, status: Status, **fields: Any) -> Row:
        dtype = "tf32" if self.case.tf32 and self.case.dtype is torch.float32 else as_text(self.case.dtype)
        fields.setdefault("dtype", dtype)
        return Row(self.op.name, self.case.name, check, tensor, status, **fields)

    def refuse(self, what: str) -> BadInput:
        """The error to raise for a mistake in the declaration that shows in this case."""
        return self.op.wrong_declaration(what, self.case)

    @functools.cached_property
    def inputs(self) -> Inputs:
        """What the case draws, with every tensor on the device."""
        inputs = self.case.draw(self.draw("inputs"))
        if not isinstance(inputs, Mapping):
            raise self.refuse(f"expected `draw` to return a dict of arguments by name, got a {type(inputs).__name__}")
        try:
            tensors = tree.tensors_in(inputs)
        except ValueError as error:
            raise self.refuse(f"among the inputs, {error}") from error
        return tree.replaced(dict(inputs), moved_to(self.device, tensors))

    def axes(self, label: str) -> Axes | None:
        """The names of a tensor's axes, if they are declared."""
        return self.case.axes.get(label, self.op.axes.get(label))


class DrawnCall(Drawn[Op]):
    """A drawn case of a function."""

    @functools.cached_property
    def call(self) -> Call:
        return Call(self.op, self.case, self.inputs)

    def axes(self, label: str) -> Axes | None:
        return self.call.axes(label)

    def axis_size(self, axis: str) -> int:
        """The length of a named axis, in the first input that has it."""
        slots = self.call.inputs.values()
        return next(slot.shape[slot.axes.index(axis)] for slot in slots if slot.axes and axis in slot.axes)

    def windowed(self, slot: Slot, x: Tensor) -> Tensor:
        """A copy of the part of x that is judged, or x itself if the case has no window."""
        if not self.case.window:
            return x
        return x[tuple(self.case.window.get(axis, slice(None)) for axis in slot.axes or ())].clone()
