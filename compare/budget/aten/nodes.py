"""A recording's steps. Each has a value that never changes."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch


class Untranslatable(NotImplementedError):
    """The code does something that a recording cannot hold."""


class Varying(NamedTuple):
    """A number among a step's arguments that may differ between the turns of a loop."""

    value: bool | int | float

    def __repr__(self) -> str:
        return type(self.value).__name__


class Data:
    """The values of a constant. Equal ones have the same `repr`."""

    def __init__(self, x: torch.Tensor) -> None:
        self.array: np.ndarray = x.detach().cpu().resolve_conj().numpy().copy()
        self._digest = hashlib.sha256(self.array.data).hexdigest()

    def __repr__(self) -> str:
        return self._digest


@dataclass(eq=False)
class Node:
    """One step. If its op has several results, it has no shape or dtype, and "item" steps pick from it."""

    op: str
    args: tuple[Any, ...]  # Another node stands for its value, also inside a list.
    shape: tuple[int, ...] | None
    dtype: torch.dtype | None  # what torch holds it in
    kwargs: dict[str, Any] = field(default_factory=dict)
    has_gradient: bool = False  # A gradient can flow from it to an input.
    from_floats: bool = False  # It depends on an input of floats.
    is_random: bool = False

    def __repr__(self) -> str:
        return "node"

    def arguments(self, kind: type) -> Iterator[Any]:
        """Yield those of its arguments that are of this kind, in order."""
        for argument in (*self.args, *self.kwargs.values()):
            yield from (x for x in (argument if type(argument) is list else [argument]) if type(x) is kind)

    def with_values(self, value_of: Callable[[Any], object]) -> tuple[list[Any], dict[str, Any]]:
        """Return its arguments with `value_of` each node and each varying number, which is called in order."""

        def replaced(x: object) -> object:
            if type(x) is list:
                return [replaced(each) for each in x]
            return value_of(x) if isinstance(x, Node | Varying) else x

        return [replaced(x) for x in self.args], {name: replaced(x) for name, x in self.kwargs.items()}

    @property
    def form(self) -> str:
        """All that two steps must share to be the same step of a loop."""
        return repr((self.op, self.args, self.kwargs, self.shape, self.dtype))


def is_inexact(dtype: torch.dtype | None) -> bool:
    return dtype is not None and (dtype.is_floating_point or dtype.is_complex)


def widest(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which the truth has a value that torch holds in this one."""
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def needed(nodes: Sequence[Node], results: Iterable[Node]) -> list[Node]:
    """Return the steps that the results depend on, in order."""
    live = set(results)
    for node in reversed(nodes):
        if node in live:
            live.update(node.arguments(Node))
    return [node for node in nodes if node in live]
