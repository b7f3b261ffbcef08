"""Reading dumps: tensors and scalars by name. Nothing in a file is ever run."""

import json
import math
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, strided

from ..errors import BadInput, describe
from .pickles import read_numpy_objects, read_unzipped, read_zipped
from .tree import by_path

FORMAT_VERSION = 1
MAX_GIB = 16.0
_NOT_DUMPS = {
    b"\x1f\x8b": "it is compressed with gzip: unpack it first",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd: unpack it first",
    b"\xfd7zXZ": "it is compressed with xz: unpack it first",
    b"BZh": "it is compressed with bzip2: unpack it first",
    b"version h": "it is a Git LFS pointer, and not the file itself: run git lfs pull",
    b"\x93NUMPY": "it is one array from numpy.save: save all the arguments by name with numpy.savez",
    b"": "it is not a .pt, .safetensors or .npz file",
}


class Ambiguous(list[str]):
    """Stands for a name that several nested entries have. It lists their paths."""


def _check_size(size: int, max_gib: float) -> None:
    if size > max_gib * 2**30:
        raise BadInput(
            f"it holds {size / 2**30:,.1f} GiB, above the limit of {max_gib:g} GiB. Raise it with --max-gib."
        )


def _read_npz(path: Path, archive: zipfile.ZipFile) -> dict[str, Any]:
    arrays = {}
    for info in archive.infolist():
        with archive.open(info) as member:
            version = np.lib.format.read_magic(member)
            header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
            (shape, fortran, dtype), start = header(member), member.tell()
            if dtype.hasobject:
                arrays[info.filename.removesuffix(".npy")] = read_numpy_objects(member, shape)
                continue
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
    return read_zipped(path, mmap=all(info.compress_type == zipfile.ZIP_STORED for info in members))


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


def read_dump(path: str | Path, max_gib: float = MAX_GIB) -> dict[str, Any]:
    """The entries by path. The format is told from the content."""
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
            loaded = read_unzipped(path)
        else:
            raise BadInput(
                next(x for start, x in _NOT_DUMPS.items() if head.startswith(start)) if head else "it is empty"
            )
        loaded = {"args": loaded} if isinstance(loaded, list | tuple) else loaded
        if not (flat := by_path(loaded)) and not isinstance(loaded, Mapping):
            raise BadInput(f"expected a dict of tensors by name, got a {type(loaded).__name__}")
        tensors = [x for x in flat.values() if isinstance(x, Tensor)]
        tensors = list({(x.data_ptr(), x.shape): x for x in tensors if x.layout == strided}.values())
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


def load_dump(path: str | Path, max_gib: float = MAX_GIB) -> dict[str, Any]:
    """The entries of a .pt, .safetensors or .npz file, on the CPU.

    A nested entry is "outer.inner", and plain "inner" too unless the top level has that name.
    """
    values = read_dump(path, max_gib)
    homes: dict[str, list[str]] = {}
    for name in (name for name in values if "." in name):
        for short in {name.partition(".")[2], name.rpartition(".")[2]}:
            homes.setdefault(short, []).append(name)
    unique = {name: values[found[0]] if len(found) == 1 else Ambiguous(found) for name, found in homes.items()}
    return {name: x for name, x in unique.items() if not name.isdigit()} | values
