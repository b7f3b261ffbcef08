"""Loading what `torch.save` wrote with torch's weights-only reader. An object in the file gets an inert stand-in."""

import collections
import pickle
import pickletools
import re
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from ..errors import BadInput

_MOST_CLASSES = 200
_SAVE_AGAIN = "Load it where you trust it, and save its tensors again with torch.save(tensors, path)."


class Skipped:
    """Stands for an object of the class that `kind` names. It keeps the object's data, and runs none of its code."""

    kind = "Python object"
    contents: Any = ()

    def __new__(cls, *args: Any) -> "Skipped":
        made = super().__new__(cls)
        made.contents = args
        return made

    def __setstate__(self, state: Any) -> None:
        self.contents = state

    def __repr__(self) -> str:
        return f"a {self.kind}, and objects are never unpickled"


def _stand_in(name: str, container: type | None = None) -> type:
    """torch fills only plain dicts and lists, so one of those stands for a subclass that has items."""
    members = {"__new__": lambda cls, *args: container()} if container else {}
    return type(name, (Skipped,), {"kind": name, "__module__": "skipped", **members})


def _numpy_globals() -> list[Any]:
    """What a pickled numpy array or scalar needs, under numpy 1's names too."""
    builders = np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]
    renamed = [(f, f"numpy.core.multiarray.{f.__name__}") for f in builders]  # type: ignore[union-attr]
    return [*builders, *renamed, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefdU"}]


def _refuse_newer_protocols(path: Path, zipped: bool) -> None:
    if zipped:
        with zipfile.ZipFile(path) as archive:
            with archive.open(next(name for name in archive.namelist() if name.endswith("data.pkl"))) as member:
                head = member.read(2)
    else:
        with path.open("rb") as file:
            head = file.read(2)
    if head in (b"\x80\x04", b"\x80\x05"):
        raise BadInput(
            f"it is in pickle protocol {head[1]}, and only torch's default, 2, is safe to read. {_SAVE_AGAIN}"
        )


def read_torch(path: Path, zipped: bool, mmap: bool) -> Any:
    """The reader stops at each class that it does not know. It is then given a stand-in, and starts again."""
    _refuse_newer_protocols(path, zipped)
    stand_ins: dict[str, type] = {}
    for _ in range(_MOST_CLASSES):
        allowed = [*_numpy_globals(), *((made, name) for name, made in stand_ins.items())]
        try:
            with torch.serialization.safe_globals(allowed), warnings.catch_warnings(), path.open("rb") as file:
                warnings.simplefilter("ignore")
                source = path if mmap and path.suffix != ".safetensors" else file  # torch would go by a path's suffix.
                return torch.load(source, map_location="cpu", weights_only=True, mmap=source is path)
        except pickle.UnpicklingError as error:
            unknown = re.search(r"GLOBAL (\S+)", str(error))
            filled = re.search(r"Can only (SETITEM|append|extend).*<class 'skipped\.(\S+)'>", str(error))
            if unknown and (name := unknown[1] if "." in unknown[1] else f"builtins.{unknown[1]}") not in stand_ins:
                stand_ins[name] = _stand_in(name)
            elif filled:
                stand_ins[filled[2]] = _stand_in(filled[2], collections.OrderedDict if filled[1] == "SETITEM" else list)
            elif unknown:
                raise BadInput(f"it holds a {name}, and objects are never unpickled. {_SAVE_AGAIN}") from error
            else:
                said = re.search(r"WeightsUnpickler error:\s*(.{1,120})", str(error))
                why = f" ({said[1]})" if said else ""
                raise BadInput(f"it is corrupt, or a pickle that is not safe to read{why}") from error
        except (TypeError, AttributeError) as error:
            if not stand_ins:
                raise
            what = ", ".join(stand_ins)
            raise BadInput(f"its tensors need {what}, and objects are never unpickled. {_SAVE_AGAIN}") from error
    raise BadInput(f"it holds objects of more than {_MOST_CLASSES} classes. {_SAVE_AGAIN}")


def read_objects(member: IO[bytes], shape: tuple[int, ...]) -> Skipped | None:
    """numpy pickles an array of objects. The only one that matters is None, which its opcodes give away."""
    if shape:
        return Skipped()
    codes = [code.name for code, _, _ in pickletools.genops(member) if not code.name.endswith(("PUT", "MEMOIZE"))]
    return None if codes[-6:] == ["EMPTY_LIST", "NONE", "APPEND", "TUPLE", "BUILD", "STOP"] else Skipped()
