"""A loaded dump as one flat table. An entry's **path** joins the keys that lead to it with dots."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import BadInput
from .pickles import Skipped
from .storing import CLASS_KEYS
from .tensors import SCALARS

Values = Mapping[str, Any]  # a dump's entries by path: tensors, scalars, skipped objects, and the groups that hold them
_MOST_ENTRIES, _DEEPEST = 500_000, 40


def by_path(data: object) -> dict[str, Any]:
    """List every value, and every group too. A key that has dots in it is a path as well."""
    found = {}
    for count, (path, x) in enumerate(_walk(data, "", ())):
        if count == _MOST_ENTRIES:
            raise BadInput(f"it has more than {_MOST_ENTRIES:,} entries: save those of the one call alone")
        found[path] = x
    return found


def members(x: object) -> list[tuple[object, object]]:
    """List what a group holds, by key. A list of scalars is one value, and a skipped object shows only tensors."""
    inside = x.contents if isinstance(x, Skipped) else x
    if isinstance(inside, Mapping):
        items = [(key, item) for key, item in inside.items() if key not in CLASS_KEYS]
    elif isinstance(inside, list | tuple) and not _has_only_scalars(inside):
        items = list(enumerate(inside))
    else:
        return []
    return [pair for pair in items if isinstance(pair[1], Tensor | np.ndarray)] if isinstance(x, Skipped) else items


def is_under(path: str, group: str) -> bool:
    """Tell whether a path is that of the group, or of something inside it."""
    return path == group or path.startswith(f"{group}.")


def moved(values: Values, new_paths: Mapping[str, str]) -> dict[str, Any]:
    """Give the entries with some under new paths. A group takes along what it holds, and may replace another entry."""
    kept, renamed = {}, {}
    for path, x in values.items():
        old = next((old for old in new_paths if is_under(path, old)), None)
        if old is None:
            kept[path] = x
        else:
            renamed[(new_paths[old] + path.removeprefix(old)).lstrip(".")] = x
    return kept | renamed


def as_tensor_or_scalar(x: object) -> object:
    """Turn numpy's values into torch's and Python's, and a parameter into a plain tensor."""
    if isinstance(x, np.ndarray) and x.dtype.kind == "V" and x.itemsize == 2:  # This is how numpy saves bf16.
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    if isinstance(x, np.generic) or (isinstance(x, np.ndarray) and x.ndim == 0):
        return x.item()
    if isinstance(x, np.ndarray) and x.dtype.kind in "biuf":
        return torch.from_numpy(x if x.dtype.isnative and x.flags.writeable else x.astype(x.dtype.newbyteorder("=")))
    return x.detach() if isinstance(x, Tensor) and (x.requires_grad or type(x) is not Tensor) else x


def _has_only_scalars(items: list[object] | tuple[object, ...]) -> bool:
    rows = (item if isinstance(item, list | tuple) else [item] for item in items)
    return all(isinstance(x, (*SCALARS, np.generic)) for row in rows for x in row)


def _walk(group: object, prefix: str, above: tuple[int, ...]) -> Iterator[tuple[str, object]]:
    if len(above) > _DEEPEST:
        raise BadInput(f"it is nested more than {_DEEPEST} levels deep")
    if id(group) in above:
        return
    for key, item in members(group):
        yield f"{prefix}{key}", as_tensor_or_scalar(item)
        yield from _walk(item, f"{prefix}{key}.", (*above, id(group)))
