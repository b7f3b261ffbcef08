"""One case of one op, drawn at one seed on one device."""

import functools
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..errors import BadInput
from ..row import Row, Status
from .base_op import BaseOp
from .case import Case, Inputs
from .draw import Draw

OpKind = TypeVar("OpKind", bound=BaseOp, covariant=True)
_FEW_ELEMENTS = 2**15


class Drawn(Generic[OpKind]):
    """The inputs, and what the declaration says of each tensor. Both the kernel's side and the oracle read it."""

    def __init__(self, op: OpKind, case: Case, device: str, seed: int) -> None:
        self.op, self.case, self.device, self.seed = op, case, device, seed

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
        elements = sum(x.numel() for x in tree_leaves(self.inputs) if isinstance(x, Tensor))
        return "cpu" if elements <= _FEW_ELEMENTS else self.device

    def draw(self, purpose: str) -> Draw:
        draw = Draw(self.seed, f"{self.case.name} {purpose}", self.case.dtype, self.device, self.case.gpu_gib > 0)
        draw.ranks = self.case.ranks or 1
        return draw

    def row(self, check: str, tensor: str, status: Status, **fields: Any) -> Row:
        return Row(self.op.name, self.case.name, check, tensor, status, **fields)

    def refuse(self, what: str) -> BadInput:
        return BadInput(f"op {self.op.name}, case {self.case.name}: {what}")

    @functools.cached_property
    def inputs(self) -> Inputs:
        inputs = self.case.draw(self.draw("inputs"))
        if not isinstance(inputs, Mapping):
            raise self.refuse(f"expected `draw` to return a dict of arguments by name, got a {type(inputs).__name__}")
        return {name: x.to(self.device) if isinstance(x, Tensor) else x for name, x in inputs.items()}

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.inputs.items() if isinstance(x, Tensor)}

    @property
    def differentiable(self) -> list[str]:
        asked = (name for name in self.op.differentiable if self.case.gradients and name not in self.case.frozen)
        return [name for name in asked if self.inputs.get(name) is not None]

    def axes(self, name: str) -> tuple[str, ...] | None:
        """A gradient has the axes of its input, and Q0, Q1, ... have those of Q."""
        known = {**self.op.axes, **self.case.axes}
        return known.get(name) or known.get(
            name[1:] if name[1:] in self.op.differentiable else name.rstrip("0123456789")
        )

    def axis_size(self, axis: str) -> int:
        tensors = ((self.axes(name) or (), x) for name, x in self.tensors.items())
        return next(x.shape[axes.index(axis)] for axes, x in tensors if axis in axes)

    def output_dtype(self, name: str) -> torch.dtype:
        return {**self.op.output_dtypes, **self.case.output_dtypes}.get(name, self.case.dtype)

    def windowed(self, name: str, x: Any) -> Any:
        """A copy of the part of x that is judged, or x itself if the case has no window."""
        if not (self.case.window and isinstance(x, Tensor)):
            return x
        return x[tuple(self.case.window.get(axis, slice(None)) for axis in self.axes(name) or ())].clone()
