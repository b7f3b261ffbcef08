"""A recording whose Python floats are arguments, so that calls which differ only in those can share compiled code."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from jax import Array

from . import table
from .nodes import Node, Varying, is_inexact, needed
from .recording import Steps

_TAKE_FLOATS = ("add", "sub", "rsub", "mul", "div", "full", "clamp", "clamp_min", "clamp_max")


class _Number:
    """The place of a float among a step's arguments."""

    def __repr__(self) -> str:
        return "number"


_NUMBER = _Number()


def without_numbers(steps: Steps, wanted: Collection[str]) -> tuple[Steps, list[float]]:
    """Return the steps that the wanted results need, with their floats taken out, and those floats in order."""
    numbers: list[float] = []
    copies: dict[Node, Node] = {}

    def replaced(x: object, node: Node) -> object:
        if type(x) is list:
            return [replaced(each, node) for each in x]
        if isinstance(x, Node):
            return copies[x]
        value = x.value if isinstance(x, Varying) else x
        if isinstance(value, float) and node.op in _TAKE_FLOATS and is_inexact(node.dtype):
            numbers.append(value)
            return _NUMBER
        return x

    for node in needed(steps.nodes, [steps.results[name] for name in wanted]):
        args = tuple(replaced(x, node) for x in node.args)
        kwargs = {name: replaced(x, node) for name, x in node.kwargs.items()}
        copies[node] = dataclasses.replace(node, args=args, kwargs=kwargs)
    return Steps.of(list(copies.values()), {name: copies[steps.results[name]] for name in wanted}), numbers


def run_with_numbers(steps: Steps, inputs: Mapping[str, Array], numbers: Sequence[Array | float]) -> dict[str, Array]:
    """Run what `without_numbers` gave, with these floats in the places of the recorded ones."""
    values: dict[Node, Array] = {}
    remaining = iter(numbers)
    for node in steps.nodes:
        if node.op == "input":
            values[node] = table.as_held(inputs[node.args[0]], node)
            continue
        args, kwargs = node.with_values(lambda x: x.value if isinstance(x, Varying) else values[x])
        args = [next(remaining) if x is _NUMBER else x for x in args]
        kwargs = {name: next(remaining) if x is _NUMBER else x for name, x in kwargs.items()}
        values[node] = table.run(node, args, kwargs)
    return {name: values[node] for name, node in steps.results.items()}
