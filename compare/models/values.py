"""The tensors in a module's arguments and results, also those in objects such as a cache."""

import copy
import enum
import types
from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..declare import tree

Data = TypeVar("Data")
_PLAIN = (bool, int, float, str, type(None))
_NO_DATA = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, Tensor)


class Place(NamedTuple):
    """A leaf, and where it lies."""

    path: str
    leaf: object
    in_object: bool
    can_be_replaced: bool  # It lies in something that a callee can change, such as a list or a cache.


def _attributes(node: object) -> dict[Hashable, object] | None:
    if isinstance(node, _NO_DATA) or not hasattr(node, "__dict__"):
        return None
    return dict(vars(node).items())


def places(named: Mapping[str, object]) -> Iterator[Place]:
    """Yield every leaf. Something that can be changed, and is reached twice, is entered only the first time."""
    entered: set[int] = set()

    def below(node: object, path: str, in_object: bool, can_be_replaced: bool) -> Iterator[Place]:
        if (inside := tree.children(node)) is None:
            if (inside := _attributes(node)) is None:
                yield Place(path, node, in_object, can_be_replaced)
                return
            in_object = True
        if not isinstance(node, tuple):
            if id(node) in entered:
                return
            entered.add(id(node))
            can_be_replaced = True
        for key, child in inside.items():
            yield from below(child, tree.joined(path, key), in_object, can_be_replaced)

    for name, node in named.items():
        yield from below(node, name, False, False)


def is_followed(leaf: object) -> bool:
    """Return whether a leaf is a tensor that holds values."""
    return isinstance(leaf, Tensor) and leaf.layout is torch.strided and leaf.numel() > 0 and not leaf.is_meta


def plain_values(found: list[Place]) -> dict[str, object]:
    return {place.path: place.leaf for place in found if isinstance(place.leaf, _PLAIN) and not place.in_object}


def replaced_in_place(named: Mapping[str, object], values: Mapping[str, object]) -> dict[str, object]:
    """Put other values at these paths. Lists, dicts and objects keep their identity, since a callee may change them."""
    on_the_way = tree.with_branches(values)

    def rebuilt(node: object, path: str) -> object:
        if path in values:
            return values[path]
        inside = tree.children(node) or _attributes(node) or {}
        changed = {
            key: rebuilt(child, tree.joined(path, key))
            for key, child in inside.items()
            if tree.joined(path, key) in on_the_way
        }
        if isinstance(node, MutableMapping | list):
            for key, child in changed.items():
                node[key] = child  # type: ignore[call-overload]
        elif isinstance(node, tuple | Mapping):
            return tree.with_children(node, changed)
        else:
            vars(node).update({str(key): child for key, child in changed.items()})
        return node

    return {name: rebuilt(node, name) if name in on_the_way else node for name, node in named.items()}


def copied(data: Data, with_gradients: bool = False) -> Data:
    """Return a copy that a model may change at will. Its tensors are outside autograd's graph."""
    copies: dict[int, object] = {}
    for place in places({"data": data}):
        if isinstance(x := place.leaf, Tensor):
            copies[id(x)] = x.detach().clone().requires_grad_(with_gradients and x.requires_grad)
        elif isinstance(x, nn.Module):
            copies[id(x)] = x
    return copy.deepcopy(data, copies)


def as_real(x: Tensor) -> Tensor:
    """Give complex numbers a last axis for their two parts."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
