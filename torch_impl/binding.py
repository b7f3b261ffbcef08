"""Putting a run's tensors into the arguments that a plan noted for a Triton kernel."""

from collections.abc import Callable
from typing import Any

from triton.tools.tensor_descriptor import TensorDescriptor

from .buffers import Buffer

Place = Callable[[Buffer], tuple[int, int]]  # the slot of the tensor that holds a buffer, and its offset in bytes


def buffers_in(argument: Any) -> list[Buffer]:
    if isinstance(argument, tuple | dict):
        return [x for item in (argument.values() if isinstance(argument, dict) else argument) for x in buffers_in(item)]
    if isinstance(argument, TensorDescriptor):
        return [argument.base]
    return [argument] if isinstance(argument, Buffer) else []


def _is_view(x: Any) -> bool:
    return type(x) is tuple and buffers_in(x) == [x[0]]


class _Address(int):
    """All that a launch needs of a descriptor's tensor."""

    data_ptr = int.__int__


def binder(argument: Any, place: Place | None) -> Callable[[list[Any]], Any] | None:
    """A function from the tensors by slot to the argument, or None if that has no buffer.

    With `place`, a buffer becomes an address, as a compiled kernel takes it. Without, it becomes its tensor.
    """
    if isinstance(argument, Buffer):
        if place is None:
            return lambda tensors: argument.within(tensors[argument.slot])
        slot, offset = place(argument)
        return lambda tensors: tensors[slot].data_ptr() + offset
    if isinstance(argument, TensorDescriptor):
        base: Any = binder(argument.base, place)

        def describe(tensors: list[Any]) -> TensorDescriptor:
            descriptor = object.__new__(TensorDescriptor)  # Its constructor would check the same fields again.
            descriptor.__dict__.update(vars(argument), base=_Address(base(tensors)) if place else base(tensors))
            return descriptor

        return describe
    if not isinstance(argument, tuple):
        return None
    # Most items are a pointer and its strides. Filling those in here saves a call for each.
    views = {i: (*place(x[0]), x[1:]) for i, x in enumerate(argument) if place and _is_view(x)}
    others = [(i, bind) for i, x in enumerate(argument) if i not in views and (bind := binder(x, place))]

    def fill(tensors: list[Any]) -> tuple[Any, ...]:
        items = [*argument]
        for i, (slot, offset, strides) in views.items():
            items[i] = (tensors[slot].data_ptr() + offset,) + strides  # noqa: RUF005 (unpacking builds a list first)
        for i, bind in others:
            items[i] = bind(tensors)
        return tuple.__new__(type(argument), items)

    return fill if views or others else None
