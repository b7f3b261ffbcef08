"""Writing dumps."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..files import replacing
from .reading import FORMAT_VERSION
from .tree import storable


def save_dump(path: str | Path, entries: Mapping[str, Any]) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        torch.save(storable(entries) | {"kerntwin_dump": FORMAT_VERSION}, file)


def save_as_new(wanted: Path, entries: Mapping[str, Any]) -> Path:
    """Under the first of `wanted`, wanted-1, ... that is free. Creating the file claims it against other processes."""
    wanted.parent.mkdir(parents=True, exist_ok=True)
    for n in itertools.count():
        path = wanted.with_stem(f"{wanted.stem}-{n}") if n else wanted
        try:
            path.touch(exist_ok=False)
            break
        except FileExistsError:
            continue
    try:
        save_dump(path, entries)
    except BaseException:
        path.unlink()
        raise
    return path
