"""Keeping torch.compile out of Triton's interpreter, whose numpy code it would trace and change."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from triton.runtime import KernelInterface

from torch_impl.interpreter.patches import Patches


@contextlib.contextmanager
def launches_not_traced() -> Iterator[None]:
    """Each launch of a Triton kernel is then a graph break."""
    launcher = KernelInterface.__getitem__

    @torch.compiler.disable
    def opaque_launcher(kernel: object, grid: object) -> Callable[..., object]:
        return torch.compiler.disable(launcher(kernel, grid))

    with Patches() as patches:
        patches.replace(KernelInterface, "__getitem__", opaque_launcher)
        yield
