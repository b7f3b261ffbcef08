"""Telling an exception that says only "there is no GPU" from a fault of the kernel."""

import ast
import linecache
import re
import traceback
from types import FrameType

from triton.runtime import interpreter as stock

from ...errors import causes, is_library

# What torch and Triton say when code asks for a GPU that is not there, or is not in use.
_NO_GPU = (
    "not compiled with CUDA", "Found no NVIDIA driver", "No CUDA GPUs", "0 active drivers", "need CUDA tensors",
    "cannot be accessed from Triton", "Only interpret mode is supported on CPU", "Expected a cuda device",
    "with arguments from the 'CPU' backend", "must be a CUDA tensor", "must be on CUDA",
)  # fmt: skip
_ASKS_FOR_THE_DEVICE = re.compile(r"\bis_(cuda|cpu)\b|\bcuda\.is_available\b|\bdevice\b.*'(cuda|cpu)\b")


class CannotInterpret(NotImplementedError):
    """The kernel calls a function that exists only on a GPU."""


def _condition_at(frame: FrameType, line: int) -> ast.expr | None:
    """Return the test of the `assert` on this line, or of the `if` that leads straight to the `raise` on it."""

    def is_there(statement: ast.stmt) -> bool:
        return statement.lineno <= line <= (statement.end_lineno or 0)

    for node in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))):
        if isinstance(node, ast.Assert) and is_there(node):
            return node.test
        if isinstance(node, ast.If) and any(isinstance(x, ast.Raise) and is_there(x) for x in node.body + node.orelse):
            return node.test
    return None


def _is_a_device_guard(frame: FrameType, line: int) -> bool:
    """Return whether the kernel's own code stops on this line because its tensors are not on a GPU."""
    if is_library(frame.f_globals.get("__name__")) or not frame.f_code.co_filename.endswith(".py"):
        return False
    condition = _condition_at(frame, line)
    return condition is not None and bool(_ASKS_FOR_THE_DEVICE.search(ast.unparse(condition)))


def needs_a_gpu(error: BaseException) -> bool:
    """Return whether an exception on the CPU says only that this code cannot run there."""
    *_, cause = causes(error)
    if isinstance(cause, CannotInterpret) or any(words in str(cause) for words in _NO_GPU):
        return True
    if isinstance(cause, AttributeError) and isinstance(
        cause.obj, stock.InterpreterBuilder | stock.InterpretedFunction
    ):
        return True
    if cause.__traceback__ is None:
        return False
    *_, (frame, line) = traceback.walk_tb(cause.__traceback__)
    if frame.f_globals.get("__name__") == stock.__name__:
        return any(words in str(cause).lower() for words in ("not supported", "unsupported"))
    return _is_a_device_guard(frame, line)
