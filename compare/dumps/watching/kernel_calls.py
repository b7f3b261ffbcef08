"""The calls that a module makes to the kernel of an op. A dump of such a call gets that op's diagnosis.

The module holds the kernel under some name of its own, so there is nothing to wrap. A profile function sees the calls.
"""

import functools
import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from ..calls import Call, copied, outputs_of, repeat
from ..declared import kernels
from ..finiteness import is_bad, is_finite
from ..origin import Phase


class KernelCall(NamedTuple):
    kernel: Callable[..., Any]
    op: str
    call: Call


class KernelCalls:
    """An argument for `sys.setprofile`."""

    def __init__(self) -> None:
        self._known = [(kernel, op) for kernel, op in kernels() if hasattr(kernel, "__code__")]
        self._codes = {kernel.__code__ for kernel, _ in self._known}
        self._open: FrameType | None = None
        self._calls: list[KernelCall] = []

    def __call__(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "call" and self._open is None and frame.f_code in self._codes:
            self._begin(frame)
        elif event == "return" and frame is self._open:
            self._open, call = None, self._calls[-1].call
            call.outputs = copied(outputs := outputs_of(result))
            for i, x in enumerate(outputs):
                if x is not None and x.requires_grad:
                    x.register_hook(functools.partial(_keep, call, i))

    def _begin(self, frame: FrameType) -> None:
        for kernel, op in self._known:
            # Every autograd.Function's `apply` has the same code.
            owner = frame.f_locals.get(frame.f_code.co_varnames[0]) if inspect.ismethod(kernel) else None
            if kernel.__code__ is frame.f_code and owner is getattr(kernel, "__self__", None):
                signature = inspect.signature(kernel, follow_wrapped=False)
                given = {n: x for n, p in signature.parameters.items() if (x := frame.f_locals[n]) is not p.default}
                bound = inspect.BoundArguments(signature, given)
                self._open = frame
                self._calls.append(KernelCall(kernel, op, Call.beginning(bound.args, bound.kwargs)))
                return

    def at_fault(self, phase: Phase) -> KernelCall | None:
        """The first that got good values and gave bad ones."""
        for each in self._calls if phase == "forward" else reversed(self._calls):
            if is_bad((each.call.args, each.call.kwargs)) or not is_finite(each.call.cotangents):
                continue
            if phase == "forward" and not is_finite(each.call.outputs):
                return each
            if (
                phase == "backward"
                and each.call.cotangents
                and not is_finite((again := repeat(each.kernel, each.call)).gradients)
            ):
                return each._replace(call=again)
        return None


def _keep(call: Call, position: int, cotangent: Tensor | None) -> None:
    if cotangent is not None:
        call.cotangents[position] = cotangent.detach().clone()
