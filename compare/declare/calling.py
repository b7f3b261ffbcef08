"""How a case's inputs become the arguments of a kernel or a reference, and how its results get their paths."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from . import tree
from .case import Inputs
from .slots import Slot


def required(function: Callable[..., Any]) -> tuple[str, ...]:
    """The names of the arguments that have no default and can be given by position."""
    parameters = inspect.signature(function).parameters.values()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty)


def parameters_of(kernel: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """A kernel's parameters, in order. None if it is compiled and does not say."""
    try:
        return list(inspect.signature(kernel.forward if isinstance(kernel, nn.Module) else kernel).parameters.values())
    except (TypeError, ValueError):
        return None


def invoke(function: Callable[..., Any], like: Callable[..., Any], inputs: Inputs) -> Any:
    """Call `function` with the arguments that `like` requires by position, and with the others by name."""
    rest = dict(inputs)
    return function(*[rest.pop(name) for name in required(like) if name in rest], **rest)


class WrongResults(TypeError):
    """A function's results are not nested as they should be. `path` says where."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path


def by_output(names: Sequence[str], returned: object) -> dict[str, Any]:
    """What a kernel or a reference returned, under the names in `Op.outputs`."""
    if isinstance(returned, tuple | list) and len(returned) == len(names):
        return dict(zip(names, returned, strict=True))
    fields = tree.children(returned) or {}
    if fields.keys() == set(names):
        return {name: fields[name] for name in names}
    if len(names) == 1:
        return {names[0]: returned}
    got = len(returned) if isinstance(returned, tuple | list) else ", ".join(map(str, fields)) or 1
    raise WrongResults(f"expected {len(names)} result(s) ({', '.join(names)}), got {got}")


def as_nested_dicts(node: object, convert: Callable[[Any], object]) -> Any:
    """A tree with each leaf converted, and each branch as a dict whose order JAX keeps."""
    if (inside := tree.children(node)) is None:
        return convert(node)
    return OrderedDict((str(key), as_nested_dicts(child, convert)) for key, child in inside.items())


class Results(NamedTuple):
    """What a kernel must return: the reference's results.

    Attributes:
        nesting: Their tree, as nested dicts. A leaf is True, or None where the reference gives nothing.
        slots: A slot for each of them, by path.
    """

    nesting: Mapping[str, Any]
    slots: dict[str, Slot]

    def read(self, returned: object) -> dict[str, Any]:
        """What a kernel returned at each slot's path. It raises `WrongResults` if that is nested in another way."""
        return _read(self.nesting, by_output(list(self.nesting), returned), "")


def _read(expected: Mapping[str, Any] | bool | None, node: object, path: str) -> dict[str, Any]:
    """A tuple or a list is matched by position, and a dict or a dataclass by name."""
    if expected is None:
        return {}
    if not isinstance(expected, Mapping):
        if isinstance(node, tuple | list):
            raise WrongResults(f"expected 1 result(s) ({path}), got {len(node)}", path)
        return {path: node}
    inside: dict[Hashable, Any] | None = tree.children(node)
    if inside is None:
        raise WrongResults(f"expected {', '.join(expected) or 'nothing'} in it, got a {type(node).__name__}", path)
    if isinstance(node, tuple | list):
        if len(node) != len(expected):
            raise WrongResults(f"expected {len(expected)} result(s), got {len(node)}", path)
        by_key = dict(zip(expected, node, strict=True))
    else:
        by_key = {str(key): child for key, child in inside.items()}
    for key, child in by_key.items():
        if key not in expected and tree.tensors_in([child]):
            raise WrongResults("the reference has no such result, so it could not be judged", tree.joined(path, key))
    found: dict[str, Any] = {}
    for key, below in expected.items():
        found |= _read(below, by_key.get(key), tree.joined(path, key))
    return found
