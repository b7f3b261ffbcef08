"""Nested inputs and results: tuples, lists, dicts and dataclasses.

A leaf's **path** joins the keys that lead to it with dots, as in `params.layers.0.weight`.
"""

import copy
import dataclasses
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any, TypeVar

from torch import Tensor

Tree = TypeVar("Tree")


def children(node: object) -> dict[Hashable, Any] | None:
    """What a branch holds, by key, index or field name. None for a leaf."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, tuple | list):
        field_names = getattr(node, "__match_args__", ())  # of a named tuple, or of a result such as torch.topk's
        return dict(zip(field_names, node, strict=True) if len(field_names) == len(node) else enumerate(node))
    if isinstance(node, SimpleNamespace):
        return dict(vars(node).items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        fields = {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
        return {**fields, **getattr(node, "__dict__", {})}
    return None


def with_children(node: Any, changed: Mapping[Hashable, object]) -> Any:
    """A copy of a branch, with other values under some of its keys. A dataclass's own checks do not run."""
    values = {**(children(node) or {}), **changed}
    if isinstance(node, tuple | list):
        return getattr(type(node), "_make", type(node))(values.values())
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return values
    node = copy.copy(node)
    for key, value in changed.items():
        if isinstance(node, MutableMapping):
            node[key] = value
        else:
            object.__setattr__(node, str(key), value)
    return node


def joined(path: str, key: Hashable) -> str:
    return f"{path}.{key}" if path else str(key)


def walk(tree: object, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, object]]:
    """Every branch and leaf below the root, with its path. A branch that holds itself is entered once."""
    if id(tree) in above:
        return
    for key, child in (children(tree) or {}).items():
        yield joined(path, key), child
        yield from walk(child, joined(path, key), (*above, id(tree)))


def leaves(tree: object) -> dict[str, Any]:
    """The leaves by path. It raises a ValueError if two have the same path, as keys with dots in them can cause."""
    found: dict[str, Any] = {}
    for path, node in walk(tree):
        if children(node) is None:
            if path in found:
                raise ValueError(f"two values have the path {path!r}")
            found[path] = node
    return found


def tensors_in(tree: object) -> dict[str, Tensor]:
    return {path: leaf for path, leaf in leaves(tree).items() if isinstance(leaf, Tensor)}


def replaced(tree: Tree, values: Mapping[str, object]) -> Tree:
    """A copy of the tree with other values at these paths. Branches that hold none of them are not copied."""
    on_the_way = with_branches(values)

    def rebuilt(node: Any, path: str) -> Any:
        if path in values:
            return values[path]
        if (inside := children(node)) is None:
            return node
        changed = {
            key: rebuilt(child, joined(path, key)) for key, child in inside.items() if joined(path, key) in on_the_way
        }
        return with_children(node, changed)

    return rebuilt(tree, "")


def branches(path: str) -> list[str]:
    """The path itself, and then each branch that it lies in, innermost first."""
    keys = path.split(".")
    return [".".join(keys[:length]) for length in range(len(keys), 0, -1)]


def with_branches(paths: Iterable[str]) -> set[str]:
    return {branch for path in paths for branch in branches(path)}


def innermost(path: str, names: Collection[str]) -> str | None:
    """The name that is this path, or else the innermost branch of it that is among the names."""
    return next((branch for branch in branches(path) if branch in names), None)
