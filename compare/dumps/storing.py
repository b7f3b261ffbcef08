"""Nested data as a dump stores it: in plain dicts, lists and tuples, which load without running any code.

A dataclass, a namespace or a named tuple is called a **record**. It is stored as a dict of its fields, with one more
key that names its class.
"""

import collections
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_is_leaf, tree_leaves

from .pickles import Skipped
from .tensors import SCALARS, branch_of, holds_itself, local_part

CLASS_KEYS = _OBJECT_CLASS, _TUPLE_CLASS = "kerntwin_class", "kerntwin_named_tuple"


def _stored_leaf(x: object) -> object:
    """A tensor is copied, so that a view does not bring the whole of its storage along. An object becomes None."""
    if isinstance(x, Tensor):
        return local_part(x).detach().to("cpu", copy=True)
    if isinstance(x, np.generic):
        x = x.item()
    return x if type(x) in SCALARS or isinstance(x, torch.dtype | torch.device) else None


def storable(node: object, convert: Callable[[object], object] = _stored_leaf, above: tuple[object, ...] = ()) -> Any:
    """Give the data in plain containers, with `convert(leaf)` for each leaf, in the order of `tensors_in`."""
    inside = None if isinstance(node, Tensor) else branch_of(node)
    if inside is None:
        return convert(node) if tree_is_leaf(node) else [storable(leaf, convert, above) for leaf in tree_leaves(node)]
    if holds_itself(node, above):
        return None
    stored = {key if type(key) is int else str(key): storable(x, convert, (*above, node)) for key, x in inside.items()}
    if isinstance(node, Mapping):
        return stored
    if isinstance(node, list):
        return list(stored.values())
    if isinstance(node, tuple) and all(type(key) is int for key in stored):
        return tuple(stored.values())
    return {**stored, _TUPLE_CLASS if isinstance(node, tuple) else _OBJECT_CLASS: type(node).__name__}


def record_classes(code: Iterable[object]) -> dict[str, type]:
    """Find the record classes that are globals beside this code, by name. A dump may ask for no other."""
    found = {}
    for module in filter(None, map(inspect.getmodule, code)):
        for x in vars(module).values():
            if isinstance(x, type) and _field_names(x):
                found[x.__name__] = x
    return found


def restored(
    node: object, classes: Mapping[str, type], at: Callable[[str, object], object] | None = None, path: str = ""
) -> Any:
    """Turn stored data back into what a function was given.

    Args:
        classes: the classes that a record may have again. Any other gets a stand-in with the same fields.
        at: gives the value to use at a path, from that path and the stored value. By default it is the stored one.
        path: that of `node`.
    """
    if at is not None:
        node = at(path, node)

    def below(key: object, child: object) -> object:
        return restored(child, classes, at, f"{path}.{key}")

    if isinstance(node, Skipped):
        node = _as_stored(node, classes)
    if isinstance(node, list | tuple):
        items = [below(i, x) for i, x in enumerate(node)]
        return items if isinstance(node, list) else tuple(items)
    if not isinstance(node, Mapping):
        return node
    fields = {key: below(key, x) for key, x in node.items() if key not in CLASS_KEYS}
    if _TUPLE_CLASS in node or _OBJECT_CLASS in node:
        name = str(node.get(_TUPLE_CLASS) or node[_OBJECT_CLASS])
        return _record(classes.get(name), fields, is_tuple=_TUPLE_CLASS in node)
    return fields


def _field_names(kind: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", ()) if issubclass(kind, tuple) else ()


def _as_stored(skipped: Skipped, classes: Mapping[str, type]) -> object:
    """Give an object that someone pickled as we would have stored it. Pickle keeps some records' fields by position."""
    name, contents = skipped.kind.rpartition(".")[2], skipped.contents
    if isinstance(contents, tuple) and len(contents) == 2 and contents[0] is None and isinstance(contents[1], Mapping):
        contents = contents[1]  # the slots of an object that has no __dict__
    if isinstance(contents, list | tuple) and name in classes and len(contents) == len(_field_names(classes[name])):
        contents = dict(zip(_field_names(classes[name]), contents, strict=True))
    return {**contents, _OBJECT_CLASS: name} if isinstance(contents, Mapping) else contents


def _record(kind: type | None, fields: dict[str, object], is_tuple: bool) -> object:
    """Make a record without running its class's constructor, which may expect other arguments than its fields."""
    if kind is None or not set(_field_names(kind)) <= set(fields):
        if is_tuple:
            stand_in: Any = collections.namedtuple("Record", fields, rename=True)  # type: ignore[misc]
            return stand_in(*fields.values())
        return SimpleNamespace(**{str(name): x for name, x in fields.items()})
    if issubclass(kind, tuple):
        return tuple.__new__(kind, [fields[name] for name in _field_names(kind)])
    record: object = object.__new__(kind)
    for name, x in fields.items():
        if name in _field_names(kind):
            object.__setattr__(record, name, x)
        elif hasattr(record, "__dict__"):
            vars(record)[name] = x
    return record
