"""The arguments that a planner gave, as Python expressions in the tensors and lengths of a later call.

In those expressions, `t3` is the tensor in slot 3 and `p3` is its address.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from .buffers import Buffer
from .lengths import Length, is_multiple, text_of


def _leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, TensorDescriptor):
        argument = (argument.base, argument.shape, argument.strides)
    if isinstance(argument, tuple | list):
        for item in argument:
            yield from _leaves(item)
    else:
        yield argument


def buffers_in(argument: Any) -> list[Buffer]:
    return [x for x in _leaves(argument) if isinstance(x, Buffer)]


def _tuple_like(model: tuple[Any, ...], items: Sequence[Any]) -> tuple[Any, ...]:
    return tuple.__new__(type(model), items)


def _view(x: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> torch.Tensor:
    if not offset and x.shape == shape and x.stride() == strides:
        return x
    return x.as_strided(shape, strides, x.storage_offset() + offset // x.itemsize)


class _Address(int):
    """All that a launch needs of a descriptor's tensor."""

    data_ptr = int.__int__


def _descriptor(model: TensorDescriptor, base: Any, shape: Sequence[int], strides: Sequence[int]) -> TensorDescriptor:
    descriptor = object.__new__(TensorDescriptor)  # Its constructor would check the same fields again.
    descriptor.__dict__.update(vars(model), base=base, shape=shape, strides=strides)
    return descriptor


class Namespace:
    """Writes expressions, and holds the objects that they name."""

    def __init__(self, **objects: Any) -> None:
        self._objects = {"view": _view, "descriptor": _descriptor, "Address": _Address, "tuple_like": _tuple_like}
        self._objects.update(objects)

    def name(self, x: Any) -> str:
        """Return a name under which expressions find x."""
        name = f"c{len(self._objects)}"
        self._objects[name] = x
        return name

    def expression(self, x: Any, addresses: bool) -> str:
        """Return the expression for an argument. A buffer becomes its address, or else its tensor."""
        if not any(isinstance(leaf, Buffer | Length) for leaf in _leaves(x)):
            return repr(x) if x is None or type(x) is int else self.name(x)
        if isinstance(x, Length):
            return x.text
        if isinstance(x, Buffer):
            if addresses:
                return f"p{x.slot} + {text_of(x.offset)}"
            return f"view(t{x.slot}, {self.items((x.shape, x.strides, x.offset), False)})"
        if isinstance(x, TensorDescriptor):
            base = f"Address({self.expression(x.base, True)})" if addresses else self.expression(x.base, False)
            return f"descriptor({self.name(x)}, {base}, {self.items((x.shape, x.strides), False)})"
        items = f"({self.items(x, addresses)})"
        if addresses or not hasattr(x, "_fields"):  # A compiled kernel does not look at the names of fields.
            return items
        return f"tuple_like({self.name(x)}, {items})"

    def items(self, arguments: Sequence[Any], addresses: bool) -> str:
        """Return the expressions for several arguments, each followed by a comma."""
        return "".join(f"{self.expression(x, addresses)}, " for x in arguments)

    def function(self, parameters: str, lines: Sequence[str]) -> Any:
        """Return the function that has these lines as its body."""
        source = "\n    ".join([f"def function({parameters}):", *lines])
        exec(compile(source, "<launch plan>", "exec"), self._objects)
        return self._objects.pop("function")


def _for_any_length(x: Any, constant: bool) -> Any:
    if isinstance(x, tuple):
        return _tuple_like(x, [_for_any_length(item, constant) for item in x])
    if isinstance(x, tl.constexpr) and isinstance(x.value, Length):
        return tl.constexpr(int(x.value))
    if not isinstance(x, Length):
        return x
    if constant:
        return int(x)
    return (0 if -(2**31) <= x < 2**31 else 2**32) + (16 if is_multiple(x, 16) else 17)


def for_any_length(kernel: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments to compile a Triton kernel with, so that it is right for every length that the plan takes.

    Triton compiles an integer apart if it is 1 or a multiple of 16. So each length gives way to a number that has only
    those properties that the length always has.
    """
    variables = {parameter.name for parameter in kernel.params if not parameter.is_constexpr}
    return {name: _for_any_length(x, name not in variables) for name, x in arguments.items()}
