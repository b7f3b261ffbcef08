"""The files of the disk cache: where they lie, how each is checked, and how their total size is bounded."""

import contextlib
import hashlib
import math
import os
from pathlib import Path

from ..errors import BadInput
from ..files import replacing

SWITCH, SIZE_LIMIT = "KERNTWIN_CACHE", "KERNTWIN_CACHE_GIB"  # The user sets these two.
FOLDER = "KERNTWIN_COMPILED_DIR"  # Only workers get this one. Any other process could have patched a reference.
_SWITCH_VALUES = {"": True, "1": True, "on": True, "true": True, "0": False, "off": False, "false": False}
_DEFAULT_GIB = 4
_BLOCK_BYTES = 4096  # Even an empty file, such as a lock, counts as this much.
_CHECKSUM_BYTES = 32


def _root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kerntwin").absolute()


def references_folder() -> Path:
    """Where our own references lie compiled, with their spreads."""
    return _root() / "references"


def jax_folder() -> Path:
    """Where JAX keeps what it compiles for every other reference."""
    return _root() / "jax"


def is_switched_on() -> bool:
    text = os.environ.get(SWITCH, "")
    if (value := _SWITCH_VALUES.get(text.strip().lower())) is None:
        raise BadInput(f"{SWITCH}: expected 0 or 1, got {text!r}")
    return value


def size_limit() -> float:
    """The most bytes that the two folders may hold together."""
    text = os.environ.get(SIZE_LIMIT) or str(_DEFAULT_GIB)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text) * 2**30
    raise BadInput(f"{SIZE_LIMIT}: expected a number of GiB, such as {_DEFAULT_GIB} or 0.5, got {text!r}")


def _checksum(path: Path, payload: bytes) -> bytes:
    """It covers the name too, so that an entry under another's name is a miss."""
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(payload)
    return checksum.digest()


def read_entry(path: Path) -> bytes | None:
    """What `write_entry` wrote there. None if the file is missing, or differs from that in any bit."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # `prune` goes by the last use.
    return payload


def write_entry(path: Path, payload: bytes) -> None:
    """A folder that is full, or cannot be written, only costs time."""
    with contextlib.suppress(OSError), replacing(path) as temporary:
        temporary.write_bytes(_checksum(path, payload) + payload)


def prune() -> None:
    """Delete the files that were used longest ago, until the rest are within the size limit."""
    if not is_switched_on():
        return
    room, files = size_limit(), []
    for folder in (references_folder(), jax_folder()):
        for parent, _, names in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                with contextlib.suppress(OSError):  # Another run may be pruning too.
                    status = path.lstat()
                    files.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), path))
    for _, size, path in sorted(files, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                path.unlink()
