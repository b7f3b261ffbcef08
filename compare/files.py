"""Writing a file so that a reader finds the old one or the whole new one, never a part."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from .errors import BadInput


def is_dump(spec: str) -> bool:
    """Whether an OP on the command line is a dump's path."""
    return spec.lower().endswith((".pt", ".pth", ".safetensors", ".npz")) or (
        "." in spec and os.path.isfile(split_dump(spec)[1])
    )


def split_dump(spec: str) -> tuple[str | None, str]:
    """The op and the path. OP@PATH is a dump of an op that the dump's own entries cannot select."""
    op, at, path = spec.partition("@")
    return (op, path) if at and not os.path.exists(spec) else (None, spec)


def check_writable(path: str | Path) -> None:
    """Refuse a path before the work whose result it is to hold."""
    path = Path(path)
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    special = path.exists() and not path.is_file()  # such as /dev/stdout, which is written in place
    if path.is_dir() or not folder.is_dir() or not os.access(path if special else folder, os.W_OK):
        raise BadInput(f"{path}: cannot write a file there")


@contextlib.contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """A temporary name that becomes `path` if the block succeeds."""
    path = Path(path)
    if path.exists() and not path.is_file():  # such as /dev/stdout
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: str | Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")
