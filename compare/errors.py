"""The two ways in which a run ends without a verdict, and what can be told about any exception."""

import difflib
import errno
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

_LIBRARIES = {"torch", "triton", "jax", "jaxlib", "numpy", __package__, *sys.stdlib_module_names}
_INSIDE_TRITON = "torch_impl.interpreter."  # our patches to Triton's interpreter
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE)
_ALLOCATORS_SAY = (
    *("out of memory", "can't allocate memory", "resource_exhausted"),
    *("cuda_error_out_of_memory", "cudaerrormemoryallocation", "cublas_status_alloc_failed"),
)


class BadInput(ValueError):
    """A name, an option or a file that cannot be used. The command exits with 2."""


class CannotJudge(RuntimeError):
    """This machine cannot do what was asked. The command exits with 3."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The exception, then what it was raised from, down to the root."""
    while error is not None:
        yield error
        error = error.__cause__


def describe(error: BaseException) -> str:
    """An exception's root cause, short enough for a row."""
    *_, cause = causes(error)
    text = f"{type(cause).__name__}: {cause}".strip().removesuffix(":")
    return text if len(text) <= 600 else f"{text[:300]} ... {text[-300:]}"


def is_library(module: str | None) -> bool:
    """Whether a module is Python's, a framework's or the judge's, and so not the code that is being judged."""
    return (module or "").partition(".")[0] in _LIBRARIES or f"{module}.".startswith(_INSIDE_TRITON)


def origin(error: BaseException) -> dict[str, Any]:
    """The fields of a row that say where an exception came from: the user's last line, and the whole traceback."""
    frames = [each for cause in causes(error) for each in traceback.walk_tb(cause.__traceback__)]
    own = [(frame.f_code, line) for frame, line in frames if not is_library(frame.f_globals.get("__name__"))]
    location = next((f"{code.co_filename}:{line}, in {code.co_name}" for code, line in reversed(own)), None)
    return {"location": location, "traceback": "".join(traceback.format_exception(error))}


def is_out_of_room(error: BaseException) -> bool:
    """Whether memory or disk ran out. Most allocators raise a plain RuntimeError, so their words are all there is."""
    return any(
        isinstance(cause, MemoryError)
        or (isinstance(cause, OSError) and cause.errno in _NO_ROOM)
        or (isinstance(cause, RuntimeError) and any(words in str(cause).lower() for words in _ALLOCATORS_SAY))
        or type(cause).__name__ == "OutOfMemoryError"
        for cause in causes(error)
    )


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that `name` is most likely a misspelling of."""
    by_lower = {each.lower(): each for each in sorted(known)}
    return next((by_lower[found] for found in difflib.get_close_matches(name.lower(), by_lower, 1, cutoff)), None)
