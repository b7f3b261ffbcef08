"""The conditions under which a kernel runs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..declare import BaseOp
from ..declare.drawn import Drawn
from ..errors import CannotJudge
from . import patches
from .device import is_usable
from .failure import KernelFailure, failure_from
from .poison import Guarded, poisoned_allocations

# Each is told when a kernel starts (True) and ends (False). That is how a crash or a hang is laid to the right side.
# None says that the work is on other processes.
observers: list[Callable[[bool | None], None]] = []
_nested: list[bool | None] = [False]


@contextlib.contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    """torch has an older and a newer way to say this, and reading either raises once they disagree.

    The older setters write both, so they come first. The newer settings are then put back as they were.
    """
    backends: Any = torch.backends
    newer = (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    before = [each.fp32_precision for each in newer]
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    backends.cudnn.allow_tf32 = allowed
    for each in newer:  # Otherwise one that is unset would inherit `torch.backends.fp32_precision`.
        each.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        of_cuda, of_cpu, of_convolutions, _ = before
        if of_cpu == "bf16":
            torch.set_float32_matmul_precision("medium")
        else:
            torch.set_float32_matmul_precision("high" if of_cuda == "tf32" else "highest")
        backends.cudnn.allow_tf32 = of_convolutions == "tf32"
        for each, precision in zip(newer, before, strict=True):
            each.fp32_precision = precision


@contextlib.contextmanager
def observed(inside: bool | None) -> Iterator[None]:
    _nested.append(inside)
    for tell in observers:
        tell(inside)
    try:
        yield
    finally:
        _nested.pop()
        for tell in observers:
            tell(_nested[-1])


@contextlib.contextmanager
def calling_kernel(drawn: Drawn[BaseOp], guarded: Sequence[Guarded] = (), poison: bool = False) -> Iterator[None]:
    """Run the block as the kernel's own code. What it raises becomes a `KernelFailure`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(allowing_tf32(drawn.case.tf32))
        if drawn.device == "cpu":
            allowed = {storage: inside for guard in guarded for storage, inside in guard.allowed.items()}
            stack.enter_context(patches.checked_accesses(allowed))
            stack.enter_context(patches.gpu_idioms())
        if poison:
            stack.enter_context(poisoned_allocations())
        stack.enter_context(observed(True))
        try:
            yield
            if drawn.device != "cpu":
                torch.cuda.synchronize()
        except (KernelFailure, CannotJudge):
            raise
        except (Exception, SystemExit) as error:
            failure = failure_from(error, drawn.device)
            if drawn.fatal_failure is None and not is_usable(drawn.device):
                drawn.fatal_failure = failure
            raise failure from error
