"""A path is one named way to run a part of `chunk_kda`. routes.py lists them all."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .problem import Problem


@dataclass(frozen=True, kw_only=True)
class Path:
    """One way to run a part of a call. Paths that do the same part are listed together, the fastest first."""

    name: str
    refusal: Callable[[Problem], str | None] = lambda p: None  # why it cannot take a problem, or None if it can
    is_fast: Callable[[Problem], bool] = lambda p: True  # whether it beats the paths that are listed after it
    needs_aligned_rows: bool = False  # of the gradient of o, which comes too late to be a reason for refusal


SomePath = TypeVar("SomePath", bound=Path)
_forced: list[str] = []  # Not thread-local: autograd runs a CUDA backward on a thread of its own.


def forced() -> tuple[str, ...]:
    """Return the names of the paths that are being forced. A kept plan depends on them."""
    return tuple(_forced)


@contextlib.contextmanager
def forcing(*paths: Path) -> Iterator[None]:
    """Make every call take these paths, whatever its size, so that each can be verified and timed.

    A call that one of them refuses raises NotImplementedError, with the reason.
    """
    depth = len(_forced)
    _forced.extend(path.name for path in paths)
    try:
        yield
    finally:
        del _forced[depth:]


def choose(paths: Sequence[SomePath], p: Problem) -> SomePath:
    """Return the one of `paths` that was forced last, or else the first that takes the problem and is fast on it."""
    for name in reversed((*_forced, *p.paths)):
        for path in paths:
            if path.name != name:
                continue
            if reason := path.refusal(p):
                raise NotImplementedError(f"the path {name} was forced, and refuses this call: {reason}")
            return path
    return next(path for path in paths if not path.refusal(p) and path.is_fast(p))
