"""Triton's interpreter, made to compute what a GPU would. Nothing in this folder runs when the kernels are on a GPU.

`corrections.py` mends what the interpreter gets wrong, and `shortcuts.py` makes it faster. Both replace private parts
of Triton, so each patch is tried on a small kernel first. A shortcut that no longer fits is skipped. If a correction no
longer holds, whatever needs it is refused.
"""

import functools
from collections.abc import Set

import torch
import triton
import triton.language as tl


@triton.jit
def _witness():
    pass


def is_active() -> bool:
    """Whether kernels were defined for the interpreter. Triton decides that when it is imported."""
    return not isinstance(_witness, triton.JITFunction) and not isinstance(tl.sum, triton.JITFunction)


@functools.cache
def install() -> Set[str]:
    """Patch the interpreter, once. Returns the names of the corrections that do not hold."""
    from . import corrections, shortcuts  # They import Triton's private parts, which a run on a GPU never needs.

    failed = corrections.install()
    shortcuts.install()
    return failed


def require(dtype: torch.dtype, tf32: bool = False) -> None:
    """Make the interpreter ready for kernels that work in `dtype`.

    Args:
        dtype: The kernels' working dtype.
        tf32: Whether a tf32 product must lose the bits that it loses on a GPU. Only a judge needs that.

    Raises:
        RuntimeError: If the interpreter is off, or cannot be trusted with such kernels.
    """
    if not is_active():
        raise RuntimeError(
            "Triton kernels need CUDA tensors. Move the tensors to a GPU or, to run them slowly on the CPU, "
            "set TRITON_INTERPRET=1 before triton is first imported."
        )
    needed = {"bf16": dtype == torch.bfloat16, "tf32": tf32}  # Every kernel needs the others.
    if wrong := sorted(name for name in install() if needed.get(name, True)):
        raise RuntimeError(
            f"The interpreter of triton {triton.__version__} computes {' and '.join(wrong)} wrongly, and kerntwin's "
            "correction does not hold on it. Upgrade kerntwin, install a triton from 3.6 to 3.9, or use a GPU."
        )
