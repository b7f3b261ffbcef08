"""Reading and writing dumps: tensors and scalars by name. Nothing in a file is ever run."""

import json
import math
import pickle
import re
import struct
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import BadInput, describe
from ..files import replacing

FORMAT_VERSION = 1
MAX_GIB = 16.0


class Ambiguous(list[str]):
    """Stands for a name that several nested entries have. It is an error only if the op needs that name."""


def _check_size(size: int, max_gib: float) -> None:
    if size > max_gib * 2**30:
        raise BadInput(
            f"it holds {size / 2**30:,.1f} GiB, above the limit of {max_gib:g} GiB. Raise it with --max-gib."
        )


def _numpy_globals() -> list[Any]:
    """What a pickled numpy array or scalar needs, under numpy 1's names too."""
    builders = np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]
    renamed = [(f, f"numpy.core.multiarray.{f.__name__}") for f in builders]  # type: ignore[union-attr]
    return [*builders, *renamed, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefdU"}]


def _read_torch(path: Path, mmap: bool) -> Any:
    try:
        with torch.serialization.safe_globals(_numpy_globals()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with path.open("rb") as file:  # Given a path, torch would go by its suffix.
                source = path if mmap and path.suffix != ".safetensors" else file
                return torch.load(source, map_location="cpu", weights_only=True, mmap=source is path)
    except pickle.UnpicklingError as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise BadInput(
                f"it holds a {found[1]}, and objects are never unpickled. Save tensors and numbers only."
            ) from error
        raise BadInput("it is a pickle that cannot be read safely: corrupt, or not written by torch.save") from error


def _read_npz(path: Path, archive: zipfile.ZipFile) -> dict[str, Any]:
    arrays = {}
    for info in archive.infolist():
        with archive.open(info) as member:
            version = np.lib.format.read_magic(member)
            header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
            (shape, fortran, dtype), start = header(member), member.tell()
            if dtype.hasobject:
                raise BadInput(f"{info.filename} holds Python objects, which are never unpickled")
            if math.prod(shape) * dtype.itemsize > info.file_size - start:
                raise BadInput(f"it is corrupt: {info.filename} is too short for its shape {list(shape)}")
            if info.compress_type == zipfile.ZIP_STORED and info.file_size > 2**20:
                with path.open("rb") as file:
                    file.seek(info.header_offset + 26)
                    start += info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                array: Any = np.memmap(path, dtype, "c", start, shape, "F" if fortran else "C")
            else:
                member.seek(0)
                array = np.lib.format.read_array(member, allow_pickle=False)
        arrays[info.filename.removesuffix(".npy")] = array
    return arrays


def _read_zip(path: Path, max_gib: float) -> Any:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        _check_size(sum(info.file_size for info in members), max_gib)
        is_torch = any(info.filename.endswith("data.pkl") for info in members)
        if not is_torch and not all(info.filename.endswith(".npy") for info in members):
            raise BadInput("it is a zip archive, but not one of torch.save or numpy.savez")
        # torch itself would load a flipped bit in silence. It can be told to write no checksums.
        if any(info.CRC for info in members) and (damaged := archive.testzip()):
            raise BadInput(f"it is corrupt: the checksum of {damaged} is wrong")
        if not is_torch:
            return _read_npz(path, archive)
    return _read_torch(path, mmap=all(info.compress_type == zipfile.ZIP_STORED for info in members))


def _read_safetensors(path: Path) -> dict[str, Any]:
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        scalars = {name: parse_scalar(text) for name, text in (file.metadata() or {}).items()}
        return scalars | {name: file.get_tensor(name) for name in file.keys()}


def parse_scalar(text: str) -> Any:
    """A number, true, false, none or a list of them, as JSON or Python spells it. Other text stays text."""
    try:
        return json.loads(
            {"true": "true", "false": "false", "none": "null", "inf": "Infinity"}.get(text.strip().lower(), text)
        )
    except ValueError:
        try:
            return float(text)
        except ValueError:
            return text


def _plain(x: Any) -> Any:
    if isinstance(x, np.ndarray) and x.dtype.kind == "V" and x.itemsize == 2:  # how numpy saves bf16
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    if isinstance(x, np.generic) or (isinstance(x, np.ndarray) and x.ndim == 0):
        return x.item()
    if isinstance(x, np.ndarray) and x.dtype.kind in "biuf":
        return torch.from_numpy(x if x.dtype.isnative and x.flags.writeable else x.astype(x.dtype.newbyteorder("=")))
    return x.detach() if isinstance(x, Tensor) else x


def _flatten(loaded: Mapping[Any, Any]) -> dict[str, Any]:
    """A nested entry is "outer.inner", and plain "inner" too unless the top level has that name."""
    flat = {str(key): _plain(x) for key, x in loaded.items()}
    for outer, group in loaded.items():
        flat |= {f"{outer}.{key}": _plain(x) for key, x in group.items()} if isinstance(group, Mapping) else {}
    homes: dict[str, list[str]] = {}
    for name in flat:
        if "." in name:
            homes.setdefault(name.split(".", 1)[1], []).append(name)
    return {name: flat[found[0]] if len(found) == 1 else Ambiguous(found) for name, found in homes.items()} | flat


def load_dump(path: str | Path, max_gib: float = MAX_GIB) -> dict[str, Any]:
    """The entries of a .pt, .safetensors or .npz file, on the CPU. The format is told from the content."""
    path = Path(path)
    try:
        _check_size(path.stat().st_size, max_gib)
        with path.open("rb") as file:
            head = file.read(9)
        if head[:4] == b"PK\x03\x04":
            loaded = _read_zip(path, max_gib)
        elif head[8:] == b"{":
            loaded = _read_safetensors(path)
        elif head[:1] == b"\x80":
            loaded = _read_torch(path, mmap=False)
        else:
            raise BadInput("it is not a .pt, .safetensors or .npz file" if head else "it is empty")
        if not isinstance(loaded, Mapping):
            raise BadInput(f"expected a dict of tensors by name, got a {type(loaded).__name__}")
        flat = _flatten(loaded)
        tensors = {id(x): x for x in flat.values() if isinstance(x, Tensor)}.values()
        _check_size(sum(x.numel() * x.element_size() for x in tensors), max_gib)  # An expanded view is small on disk.
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise BadInput(f"{path}: {error.strerror}") from error
    except Exception as error:  # The readers raise half a dozen types for a damaged file.
        raise BadInput(f"{path}: it is cut short or corrupt ({describe(error).splitlines()[0][:160]})") from error
    if isinstance(version := flat.get("kerntwin_dump"), int) and version > FORMAT_VERSION:
        raise BadInput(f"{path}: expected dump format {FORMAT_VERSION} or older, got {version}. Upgrade kerntwin.")
    return flat


def save_dump(path: str | Path, entries: Mapping[str, Any]) -> None:
    """Atomically. Tensors are copied, so that a view does not bring the whole of its storage along."""
    own = {name: x.detach().to("cpu", copy=True) if isinstance(x, Tensor) else x for name, x in entries.items()}
    with replacing(path) as temporary, temporary.open("wb") as file:
        torch.save(own | {"kerntwin_dump": FORMAT_VERSION}, file)
