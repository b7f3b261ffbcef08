"""Writing dumps."""

import itertools
from collections.abc import Mapping
from pathlib import Path

import torch

from ..files import replacing
from .reading import FORMAT_VERSION
from .storing import storable


def save_dump(path: str | Path, entries: Mapping[str, object]) -> None:
    """Write a dump. A file that is there is replaced only once the new one is whole."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        torch.save(storable(dict(entries)) | {"kerntwin_dump": FORMAT_VERSION}, file)


def save_as_new(wanted: Path, entries: Mapping[str, object]) -> Path:
    """Write a dump under the first of `wanted`, wanted-1, ... that is free, and give its path."""
    wanted.parent.mkdir(parents=True, exist_ok=True)
    for n in itertools.count():
        path = wanted.with_stem(f"{wanted.stem}-{n}") if n else wanted
        try:
            path.touch(exist_ok=False)  # This claims the name against other processes.
            break
        except FileExistsError:
            continue
    try:
        save_dump(path, entries)
    except BaseException:
        path.unlink()
        raise
    return path
