"""Nested data, as a dump or a call has it. A path joins the keys that lead to a value with dots."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ..errors import BadInput
from .pickles import Skipped

Data = TypeVar("Data")
_MOST_ENTRIES, _DEEPEST = 500_000, 40
_SCALARS = (int, float, str, bool, type(None))


def _is_record(x: Any) -> bool:
    return dataclasses.is_dataclass(x) and not isinstance(x, type)


def local_part(x: Tensor) -> Tensor:
    """Give this rank's part of a DTensor, and any other tensor as it is."""
    return getattr(x, "_local_tensor", x)


def tensors_in(data: Any) -> list[Tensor]:
    if isinstance(data, Tensor):
        return [data]
    found: list[Tensor] = []
    for x in tree_leaves(data):
        found += (
            [x] if isinstance(x, Tensor) else tensors_in(vars(x)) if _is_record(x) and hasattr(x, "__dict__") else []
        )
    return found


def map_tensors(function: Callable[[Tensor], Any], data: Any) -> Any:
    """`data` with each of its tensors replaced, in the order of `tensors_in`."""

    def one(x: Any) -> Any:
        if _is_record(x) and hasattr(x, "__dict__") and tensors_in(x):
            x = copy.copy(x)
            vars(x).update(map_tensors(function, vars(x)))
        return function(x) if isinstance(x, Tensor) else x

    return tree_map(one, data)


def storable(x: Any, leaf: Callable[[Tensor], Tensor] = lambda x: local_part(x).detach().to("cpu", copy=True)) -> Any:
    """Tensors on the CPU and scalars, in plain dicts, lists and tuples. Any other object becomes None.

    By default tensors are copied, so that a view does not bring the whole of its storage along.
    """
    if isinstance(x, Tensor):
        return leaf(x)
    if isinstance(x, Mapping) or (_is_record(x) and hasattr(x, "__dict__")):
        items = x.items() if isinstance(x, Mapping) else vars(x).items()
        return {key if type(key) is int else str(key): storable(item, leaf) for key, item in items}
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(storable(item, leaf) for item in x)
    x = x.item() if isinstance(x, np.generic) else x
    return x if type(x) in _SCALARS or isinstance(x, torch.dtype | torch.device) else None


def _plain(x: Any) -> Any:
    if isinstance(x, np.ndarray) and x.dtype.kind == "V" and x.itemsize == 2:  # how numpy saves bf16
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    if isinstance(x, np.generic) or (isinstance(x, np.ndarray) and x.ndim == 0):
        return x.item()
    if isinstance(x, np.ndarray) and x.dtype.kind in "biuf":
        return torch.from_numpy(x if x.dtype.isnative and x.flags.writeable else x.astype(x.dtype.newbyteorder("=")))
    return x.detach() if isinstance(x, Tensor) and (x.requires_grad or type(x) is not Tensor) else x


def children(x: Any) -> list[tuple[Any, Any]]:
    """A list of scalars is one value. A skipped object gives up its tensors, and none of its options."""
    inside = x.contents if isinstance(x, Skipped) else x
    if isinstance(inside, Mapping):
        items = list(inside.items())
    elif isinstance(inside, list | tuple) and not _only_numbers(inside):
        items = list(enumerate(inside))
    else:
        return []
    return [pair for pair in items if isinstance(pair[1], Tensor | np.ndarray)] if isinstance(x, Skipped) else items


def _only_numbers(items: list[Any] | tuple[Any, ...]) -> bool:
    rows = (item if isinstance(item, list | tuple) else [item] for item in items)
    return all(isinstance(x, (*_SCALARS, np.generic)) for row in rows for x in row)


def _walk(x: Any, prefix: str, above: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if len(above) > _DEEPEST:
        raise BadInput(f"it is nested more than {_DEEPEST} levels deep")
    for key, item in children(x) if id(x) not in above else ():
        yield f"{prefix}{key}", _plain(item)
        yield from _walk(item, f"{prefix}{key}.", (*above, id(x)))


def by_path(data: Any) -> dict[str, Any]:
    """Every value, containers too. A key that has dots in it is a path as well."""
    found: dict[str, Any] = {}
    for count, (path, x) in enumerate(_walk(data, "", ())):
        if count == _MOST_ENTRIES:
            raise BadInput(f"it has more than {_MOST_ENTRIES:,} entries: save those of the one call alone")
        found[path] = x
    return found
