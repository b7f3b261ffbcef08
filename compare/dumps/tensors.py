"""The tensors in a call's arguments or in its result, however they are nested."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_is_leaf, tree_map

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
    return cast(Data, _mapped(function, data, ()))


def _mapped(function: Callable[[Tensor], object], node: object, above: tuple[object, ...]) -> object:
    if isinstance(node, Tensor):
        return function(node)
    if type(node) in SCALARS:
        return node
    # torch.compile can rebuild the classes that torch's pytrees know, such as a ModelOutput, but cannot copy them.
    inside = None if torch.compiler.is_dynamo_compiling() and not tree_is_leaf(node) else children(node)
    if inside is None:
        return node if tree_is_leaf(node) else tree_map(lambda leaf: _mapped(function, leaf, above), node)
    if any(node is branch for branch in above):
        return node
    mapped = {key: _mapped(function, child, (*above, node)) for key, child in inside.items()}
    changed = {key: child for key, child in mapped.items() if child is not inside[key]}
    return with_children(node, changed) if changed else node
