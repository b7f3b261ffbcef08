"""Loading what `torch.save` wrote, with torch's weights-only reader. An object in the file gets an inert stand-in."""

import collections
import pickle
import pickletools
import re
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
import torch

from ..errors import BadInput
from .unzipped_format import repack

_MOST_CLASSES = 200
_SAVE_AGAIN = "Load it where you trust it, and save its tensors again with torch.save(tensors, path)."


class Skipped:
    """Stands for an object of the class that `kind` names. It keeps the object's data, and runs none of its code."""

    kind = "Python object"
    contents: object = ()

    def __new__(cls, *args: object) -> "Skipped":
        made = super().__new__(cls)
        made.contents = args
        return made

    def __setstate__(self, state: object) -> None:
        self.contents = state

    def __repr__(self) -> str:
        return f"a {self.kind}, and objects are never unpickled"


def read_zipped(path: Path, mmap: bool) -> object:
    """Load a file in torch's zip format. With `mmap`, its tensors are read from the disk as they are used."""
    with zipfile.ZipFile(path) as archive:
        with archive.open(next(name for name in archive.namelist() if name.endswith("data.pkl"))) as member:
            _refuse_newer_protocols(member)
    if mmap and path.suffix != ".safetensors":  # Given a path, torch would go by its suffix.
        return _load(path)
    with path.open("rb") as file:
        return _load(file)


def read_unzipped(path: Path) -> object:
    """Load a file in torch's old format, by way of a temporary copy in the zip format."""
    with path.open("rb") as old, tempfile.TemporaryFile() as new:
        _refuse_newer_protocols(old)
        old.seek(0)
        repack(old, new)
        return _load(new)


def read_numpy_objects(member: IO[bytes], shape: tuple[int, ...]) -> Skipped | None:
    """numpy pickles an array of objects. The only one that matters is None, which its opcodes give away."""
    if shape:
        return Skipped()
    codes = [code.name for code, _, _ in pickletools.genops(member) if not code.name.endswith(("PUT", "MEMOIZE"))]
    return None if codes[-6:] == ["EMPTY_LIST", "NONE", "APPEND", "TUPLE", "BUILD", "STOP"] else Skipped()


def _refuse_newer_protocols(pickled: IO[bytes]) -> None:
    head = pickled.read(2)
    if head in (b"\x80\x04", b"\x80\x05"):
        raise BadInput(
            f"it is in pickle protocol {head[1]}, and only torch's default, 2, is safe to read. {_SAVE_AGAIN}"
        )


def _load(source: Path | IO[bytes]) -> object:
    """torch's reader stops at each class that it does not know. It is then given a stand-in, and starts again."""
    stand_ins: dict[str, type] = {}
    for _ in range(_MOST_CLASSES):
        allowed = [*_numpy_globals(), *((made, name) for name, made in stand_ins.items())]
        if not isinstance(source, Path):
            source.seek(0)
        try:
            with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
                return torch.load(source, map_location="cpu", weights_only=True, mmap=isinstance(source, Path))
        except pickle.UnpicklingError as error:
            _add_stand_in(stand_ins, error)
        except (TypeError, AttributeError) as error:
            if not stand_ins:
                raise
            needed = ", ".join(stand_ins)
            raise BadInput(f"its tensors need {needed}, and objects are never unpickled. {_SAVE_AGAIN}") from error
    raise BadInput(f"it holds objects of more than {_MOST_CLASSES} classes. {_SAVE_AGAIN}")


def _add_stand_in(stand_ins: dict[str, type], error: pickle.UnpicklingError) -> None:
    """Add the stand-in that gets the reader past this error, or say why none can."""
    if unknown := re.search(r"GLOBAL (\S+)", str(error)):
        name = unknown[1] if "." in unknown[1] else f"builtins.{unknown[1]}"
        if name in stand_ins:
            raise BadInput(f"it holds a {name}, and objects are never unpickled. {_SAVE_AGAIN}") from error
        stand_ins[name] = _stand_in(name)
    elif filled := re.search(r"Can only (SETITEM|append|extend).*<class 'skipped\.(\S+)'>", str(error)):
        stand_ins[filled[2]] = _stand_in(filled[2], collections.OrderedDict if filled[1] == "SETITEM" else list)
    else:
        said = re.search(r"WeightsUnpickler error:\s*(.{1,120})", str(error))
        why = f" ({said[1]})" if said else ""
        raise BadInput(f"it is corrupt, or a pickle that is not safe to read{why}") from error


def _stand_in(name: str, container: type | None = None) -> type:
    """torch fills only plain dicts and lists, so one of those stands for a subclass that has items."""
    members: dict[str, object] = {"kind": name, "__module__": "skipped"}
    if container:
        members["__new__"] = lambda cls, *args: container()
    return type(name, (Skipped,), members)


def _numpy_globals() -> list:
    """List what a pickled numpy array or scalar needs, under numpy 1's names too."""
    builders = np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]
    renamed = [(f, f"numpy.core.multiarray.{f.__name__}") for f in builders]  # type: ignore[union-attr]
    return [*builders, *renamed, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefdU"}]
