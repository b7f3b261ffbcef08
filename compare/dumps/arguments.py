"""The arguments of a dump's call, to make that call again."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import BadInput
from .calls import Args, Kwargs
from .origin import STATE, Origin
from .paths import Values, by_path
from .reading import read_dump
from .storing import record_classes, restored
from .tensors import map_tensors


class SavedCall(NamedTuple):
    args: Args
    kwargs: Kwargs
    origin: Origin
    state: dict[str, Tensor]  # the module's parameters and buffers, if they were saved


def arguments_in(values: Values, origin: Origin, code: Iterable[object]) -> tuple[Args, Kwargs]:
    """Return the call's arguments. Each tensor that required a gradient does so again.

    A record gets its own class if that is a global beside some of this code.
    """
    stored = {name: values[name] for name in (*origin.positional, *origin.keywords)}
    for path, x in by_path(stored).items():
        if isinstance(x, Tensor):
            x.requires_grad_(path in origin.differentiable)
    arguments = restored(stored, record_classes(code))
    return (
        tuple(arguments[name] for name in origin.positional),
        {name.removeprefix("inputs."): arguments[name] for name in origin.keywords},
    )


def read_call(path: str | Path, device: torch.device | str, code: Iterable[object]) -> SavedCall:
    """Read a dump from `capture`, `watch` or `verify_model`, and put its tensors on the device."""
    values = read_dump(path)
    if (origin := Origin.of(values)) is None or origin.phase == "step":
        raise BadInput(f"{path}: expected the dump of a call, as `capture`, `watch` and `verify_model` write one")
    names = (*origin.positional, *origin.keywords, STATE)
    moved = map_tensors(lambda x: x.to(device), {name: values.get(name) for name in names})
    return SavedCall(*arguments_in(moved, origin, code), origin, moved[STATE] or {})
