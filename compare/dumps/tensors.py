"""The tensors in a call's arguments or in its result, however they are nested."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_is_leaf, tree_unflatten

from ..declare.tree import children, with_children

Data = TypeVar("Data")
SCALARS = (int, float, str, bool, type(None))


def local_part(x: Tensor) -> Tensor:
    """Give this rank's part of a DTensor, and any other tensor as it is."""
    return getattr(x, "_local_tensor", x)


def tensors_in(data: object) -> list[Tensor]:
    """List the tensors in the order in which `map_tensors` meets them."""
    found: list[Tensor] = []

    def collect(x: Tensor) -> Tensor:
        found.append(x)
        return x

    map_tensors(collect, data)
    return found


def map_tensors(function: Callable[[Tensor], object], data: Data) -> Data:
    """Give `data` with `function(x)` in place of each tensor x. A branch in which nothing changes is not copied."""
    mapped, _ = _mapped(function, data, ())
    return cast(Data, mapped)


def branch_of(node: object) -> dict[Hashable, object] | None:
    """Give what a branch holds, or None for a leaf. torch.compile cannot trace the reading of an object's __dict__."""
    if not torch.compiler.is_dynamo_compiling() or isinstance(node, Mapping | tuple | list):
        return children(node)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return None


def _rebuilt(node: object, changed: dict[Hashable, object]) -> object:
    if not torch.compiler.is_dynamo_compiling() or isinstance(node, Mapping | tuple | list):
        return with_children(node, changed)
    record = object.__new__(type(node))
    for name, x in {**(branch_of(node) or {}), **changed}.items():
        object.__setattr__(record, str(name), x)
    return record


def holds_itself(node: object, above: tuple[object, ...]) -> bool:
    """Tell whether a branch is one of those that it lies in. torch.compile cannot compare containers in that way."""
    return not torch.compiler.is_dynamo_compiling() and any(node is branch for branch in above)


def _mapped(function: Callable[[Tensor], object], node: object, above: tuple[object, ...]) -> tuple[object, bool]:
    """Give the mapped node, and whether anything in it has changed."""
    if isinstance(node, Tensor):
        new = function(node)
        return new, new is not node
    if type(node) in SCALARS or holds_itself(node, above):
        return node, False
    # torch.compile can rebuild the classes that torch's pytrees know, such as a ModelOutput, but cannot copy them.
    inside = None if torch.compiler.is_dynamo_compiling() and not tree_is_leaf(node) else branch_of(node)
    if inside is not None:
        mapped = {key: _mapped(function, child, (*above, node)) for key, child in inside.items()}
        changed = {key: child for key, (child, has_changed) in mapped.items() if has_changed}
        return (_rebuilt(node, changed), True) if changed else (node, False)
    if not tree_is_leaf(node):
        leaves, structure = tree_flatten(node)
        results = [_mapped(function, leaf, above) for leaf in leaves]
        if any(has_changed for _, has_changed in results):
            return tree_unflatten([leaf for leaf, _ in results], structure), True
    return node, False
