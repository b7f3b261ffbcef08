"""The calls that a module makes to the kernel of an op. A dump of such a call gets that op's diagnosis.

The module holds the kernel under some name of its own, so there is nothing to wrap. A profile function sees the calls.
"""

import functools
import inspect
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from torch import Tensor

from ..calls import Call, copied, outputs_of
from ..declared import kernels
from ..finiteness import has_nan_or_plus_infinity, is_finite
from ..origin import Phase
from ..rerunning import rerun


class KernelCall(NamedTuple):
    kernel: Callable[..., object]
    op: str  # its name on a command line
    call: Call


class KernelCalls:
    """A function for `sys.setprofile`, which records each outermost call of a known kernel."""

    def __init__(self) -> None:
        self._known = [(kernel, op) for kernel, op in kernels() if hasattr(kernel, "__code__")]
        self._codes = {kernel.__code__ for kernel, _ in self._known}
        self._open_frame: FrameType | None = None
        self._calls: list[KernelCall] = []

    def __call__(self, frame: FrameType, event: str, result: object) -> None:
        if event == "call" and self._open_frame is None and frame.f_code in self._codes:
            self._begin(frame)
        elif event == "return" and frame is self._open_frame:
            self._end(result)

    def at_fault(self, phase: Phase) -> KernelCall | None:
        """Find the first call that got good values and gave bad ones."""
        for each in self._calls if phase == "forward" else reversed(self._calls):
            call = each.call
            if has_nan_or_plus_infinity((call.args, call.kwargs)) or not is_finite(call.cotangents):
                continue
            if phase == "forward" and not is_finite(call.outputs):
                return each
            if phase == "backward" and call.cotangents:
                with_gradients = rerun(each.kernel, call)
                if not is_finite(with_gradients.gradients):
                    return each._replace(call=with_gradients)
        return None

    def _begin(self, frame: FrameType) -> None:
        for kernel, op in self._known:
            # Every autograd.Function's `apply` has the same code, so a method is also known by its owner.
            owner = frame.f_locals.get(frame.f_code.co_varnames[0]) if inspect.ismethod(kernel) else None
            if kernel.__code__ is frame.f_code and owner is getattr(kernel, "__self__", None):
                signature = inspect.signature(kernel, follow_wrapped=False)
                values = {name: frame.f_locals[name] for name in signature.parameters}
                given = {name: x for name, x in values.items() if x is not signature.parameters[name].default}
                bound = inspect.BoundArguments(signature, given)
                self._open_frame = frame
                self._calls.append(KernelCall(kernel, op, Call.beginning(bound.args, bound.kwargs)))
                return

    def _end(self, result: object) -> None:
        self._open_frame = None
        call = self._calls[-1].call
        call.result = copied(result)
        for position, x in enumerate(outputs_of(result)):
            if x is not None and x.requires_grad:
                x.register_hook(functools.partial(_keep_cotangent, call, position))


def _keep_cotangent(call: Call, position: int, cotangent: Tensor | None) -> None:
    if cotangent is not None:
        call.cotangents[position] = cotangent.detach().clone()
