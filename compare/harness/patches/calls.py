"""Seeing which Triton functions a kernel runs in the interpreter, and running others in their place."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton.language as tl
from triton.runtime import interpreter

from torch_impl.interpreter.patches import Original, Patches

from .proof import Patch, proven

Function = Callable[..., Any]  # the Python function under a `triton.jit`


def _stores_1(x: tl.tensor) -> None:
    tl.store(x, 1)


def _stores_2(x: tl.tensor) -> None:
    tl.store(x, 2)


def _holds(patch: Patch) -> bool:
    x = torch.zeros(1, dtype=torch.int32, device="cpu")
    with patch({_stores_1: _stores_2}.get):
        interpreter.InterpretedFunction(_stores_1)[(1,)](x)
    return x.item() == 2


@proven("see and replace the functions that a kernel runs", _holds)
def intercepting(choose: Callable[[Function], Function | None]) -> Iterator[None]:
    """Show `choose` each function as it is launched or called. If it returns another, that one runs."""

    def rewrite(original: Original, self: interpreter.InterpretedFunction) -> Function:
        other = choose(self.fn)
        return original(self if other is None else interpreter.InterpretedFunction(other))

    with Patches() as patches:
        patches.wrap(interpreter.InterpretedFunction, "rewrite", rewrite)
        yield
