"""How a case's inputs become the arguments of a kernel or a reference, and its results get their names."""

import inspect
from collections.abc import Callable
from typing import Any

from .case import Inputs
from .function_op import Op


def required(function: Callable[..., Any]) -> tuple[str, ...]:
    """The names of the arguments that have no default and can be given by position."""
    parameters = inspect.signature(function).parameters.values()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty)


def call(function: Callable[..., Any], like: Callable[..., Any], inputs: Inputs) -> Any:
    """Call with the arguments that `like` requires by position, and the others by name."""
    rest = dict(inputs)
    return function(*[rest.pop(name) for name in required(like) if name in rest], **rest)


def by_name(op: Op, result: Any) -> dict[str, Any]:
    """A kernel's or a reference's results by name, without those that are None."""
    results = tuple(result) if isinstance(result, tuple | list) else (result,)
    if len(results) != len(op.outputs):
        raise TypeError(f"expected {len(op.outputs)} result(s) ({', '.join(op.outputs)}), got {len(results)}")
    return {name: x for name, x in zip(op.outputs, results, strict=True) if x is not None}
