"""The ways in which `moe_lora` can run its grouped products, each with its launch config. All were timed on an H100."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .. import nvrtc
from .operands import Operands


class Path(NamedTuple):
    rows: int
    columns: int  # of all the base products in a program together
    warps: int
    busy: bool  # Then weights come by bulk copy, and x A^T has a pass of its own: in the loop it would cost more.
    parts: int  # The input's gradient is made for so many ranges of its columns in turn, to save memory.
    activation_rows: int
    cuda: bool = False  # The CUDA kernels take each product that they can, and Triton's take the rest.


_TALL_TILES = Path(128, 256, 8, True, 2, 32)
PATHS = {
    "short tiles": Path(64, 128, 4, False, 1, 16),  # for few rows per expert, where only the weights' traffic counts
    "tall tiles": _TALL_TILES,  # for many, where the tensor cores do
    "cuda": _TALL_TILES._replace(cuda=True),  # for bf16 on Hopper
}
_forced: list[str] = []  # Not thread-local: autograd runs a CUDA backward on a thread of its own.


@contextlib.contextmanager
def forcing(name: str) -> Iterator[None]:
    """Make `moe_lora` take the path of this name, so that each can be verified at any size.

    A call that the path cannot take raises NotImplementedError.
    """
    if name not in PATHS:
        raise ValueError(f"expected one of the paths {list(PATHS)}, got {name!r}")
    _forced.append(name)
    try:
        yield
    finally:
        _forced.pop()


def forced() -> str | None:
    """Return the name of the path that is being forced. It is among a plan's options."""
    return _forced[-1] if _forced else None


def _cuda_refusal(x: Operands) -> str | None:
    if x.input_data.dtype != torch.bfloat16:
        return "it needs bf16"
    if any(size % 8 for size in x.gate_proj.shape[1:]):
        return "H and I must be multiples of 8"
    return nvrtc.refusal(x.input_data.device)


def paths_by_length(x: Operands) -> tuple[str, str]:
    """Name the paths that such operands take with few rows for each expert, and with many."""
    return "short tiles", "tall tiles" if _cuda_refusal(x) else "cuda"


def fastest(x: Operands) -> str:
    """Name the path that these operands take unless another is forced."""
    few, many = paths_by_length(x)
    return many if x.expert_ids.numel() > PATHS[few].rows * x.gate_proj.shape[0] else few


def path_for(x: Operands, name: str | None) -> Path:
    """Return the path of that name, or else the fastest for these operands."""
    path = PATHS[name or fastest(x)]
    if path.cuda and (reason := _cuda_refusal(x)):
        raise NotImplementedError(f'the path "{name}" cannot take this call: {reason}')
    if x.input_data.dtype == torch.float32:  # Three tf32 products keep two parts of each operand in registers.
        return path._replace(rows=64, columns=64, warps=4)
    return path
