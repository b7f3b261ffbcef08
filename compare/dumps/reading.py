"""Reading dumps: tensors and scalars by name. Nothing in a file is ever run."""

import contextlib
import json
import math
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor, strided

from ..errors import BadInput, describe
from .paths import by_path
from .pickles import read_numpy_objects, read_unzipped, read_zipped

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


def load_dump(path: str | Path, max_gib: float = MAX_GIB) -> dict[str, Any]:
    """Load a dump's entries onto the CPU, without running any code that the file holds.

    Args:
        path: a .pt, .safetensors or .npz file. The format is told from the content.
        max_gib: the size of the largest dump to read.

    Returns:
        The entries by name. A nested one is "outer.inner", and plain "inner" too unless the top level has that name.

    Example:
        >>> dump = compare.load_dump("nan.pt")
        >>> dump["q"].isnan().any()
        tensor(False)
    """
    values = read_dump(path, max_gib)
    paths_by_name: dict[str, list[str]] = {}
    for nested in (name for name in values if "." in name):
        for name in {nested.partition(".")[2], nested.rpartition(".")[2]}:
            if not name.isdigit():
                paths_by_name.setdefault(name, []).append(nested)
    by_name = {name: values[paths[0]] if len(paths) == 1 else Ambiguous(paths) for name, paths in paths_by_name.items()}
    return by_name | values


def read_dump(path: str | Path, max_gib: float = MAX_GIB) -> dict[str, Any]:
    """Give a dump's entries by path. Whatever is wrong with the file is raised as `BadInput`."""
    try:
        values = _read_values(Path(path), max_gib)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise BadInput(f"{path}: {error.strerror}") from error
    except Exception as error:  # The readers raise half a dozen types for a damaged file.
        raise BadInput(f"{path}: it is cut short or corrupt ({describe(error).splitlines()[0][:160]})") from error
    if isinstance(version := values.get("kerntwin_dump"), int) and version > FORMAT_VERSION:
        raise BadInput(f"{path}: expected dump format {FORMAT_VERSION} or older, got {version}. Upgrade kerntwin.")
    return values


def parse_scalar(text: str) -> object:
    """Read a number, true, false, none or a list of them, as JSON or Python spells it. Other text stays text."""
    as_json = {"true": "true", "false": "false", "none": "null", "inf": "Infinity"}.get(text.strip().lower(), text)
    for parse in (json.loads, float):
        with contextlib.suppress(ValueError):
            return parse(as_json)
    return text


def _read_values(path: Path, max_gib: float) -> dict[str, Any]:
    _check_size(path.stat().st_size, max_gib)
    loaded = _read_any_format(path, max_gib)
    values = by_path({"args": loaded} if isinstance(loaded, list | tuple) else loaded)
    if not values and not isinstance(loaded, Mapping):
        raise BadInput(f"expected a dict of tensors by name, got a {type(loaded).__name__}")
    tensors = {(x.data_ptr(), x.shape): x for x in values.values() if isinstance(x, Tensor) and x.layout == strided}
    _check_size(
        sum(x.numel() * x.element_size() for x in tensors.values()), max_gib
    )  # An expanded view is small on disk.
    return values


def _read_any_format(path: Path, max_gib: float) -> object:
    with path.open("rb") as file:
        head = file.read(9)
    if not head:
        raise BadInput("it is empty")
    if head.startswith(b"PK\x03\x04"):
        return _read_zip(path, max_gib)
    if head[8:] == b"{":
        return _read_safetensors(path)
    if head.startswith(b"\x80"):
        return read_unzipped(path)
    raise BadInput(next(reason for start, reason in _NOT_DUMPS.items() if head.startswith(start)))


def _check_size(size: int, max_gib: float) -> None:
    if size > max_gib * 2**30:
        raise BadInput(
            f"it holds {size / 2**30:,.1f} GiB, above the limit of {max_gib:g} GiB. Raise it with --max-gib."
        )


def _read_zip(path: Path, max_gib: float) -> object:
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


def _read_safetensors(path: Path) -> dict[str, object]:
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        scalars = {name: parse_scalar(text) for name, text in (file.metadata() or {}).items()}
        return scalars | {name: file.get_tensor(name) for name in file.keys()}


def _read_npz(path: Path, archive: zipfile.ZipFile) -> dict[str, object]:
    arrays = {}
    for info in archive.infolist():
        with archive.open(info) as member:
            arrays[info.filename.removesuffix(".npy")] = _read_npy(path, info, member)
    return arrays


def _read_npy(path: Path, info: zipfile.ZipInfo, member: IO[bytes]) -> object:
    """Read one array of an .npz file. A large one is memory-mapped, unless it is compressed."""
    is_version_1 = np.lib.format.read_magic(member) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read_header(member)
    if dtype.hasobject:
        return read_numpy_objects(member, shape)
    if math.prod(shape) * dtype.itemsize > info.file_size - member.tell():
        raise BadInput(f"it is corrupt: {info.filename} is too short for its shape {list(shape)}")
    if info.compress_type == zipfile.ZIP_STORED and info.file_size > 2**20:
        return np.memmap(path, dtype, "c", _start_of(path, info) + member.tell(), shape, "F" if is_fortran else "C")
    member.seek(0)
    return np.lib.format.read_array(member, allow_pickle=False)


def _start_of(path: Path, info: zipfile.ZipInfo) -> int:
    """Find where a zip member's data begins. The last 4 bytes of its 30-byte header give two more lengths."""
    with path.open("rb") as file:
        file.seek(info.header_offset + 26)
        return info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
