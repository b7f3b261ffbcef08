"""What a kernel's exception means: a fault, a deliberate refusal, or trouble with the machine."""

import dis
from types import TracebackType
from typing import Any

from ..declare import BaseOp, Op
from ..errors import causes, describe, is_library, is_out_of_room, origin
from ..row import Kind, Status
from .device import is_usable
from .patches import OutOfBounds, needs_a_gpu

# What is said when a backward reaches an autograd.Function, a custom op, a built-in op or a Pallas call that has none.
_NO_BACKWARD = (
    "must implement either the backward",
    "no autograd formula was registered",
    "derivative for ",
    "Linearization failed",
)
_FORWARD_ONLY = "If it is meant to have no backward, pass --forward-only"


class KernelFailure(Exception):
    """The kernel gave no usable result. Any other exception is not the kernel's doing."""

    def __init__(self, kind: Kind, reason: str, tensor: str = "", error: BaseException | None = None) -> None:
        super().__init__(reason)
        self.kind, self.tensor = kind, tensor
        self.origin = origin(error) if error else {}

    def __reduce__(self) -> tuple[Any, ...]:
        return KernelFailure, (self.kind, str(self)), vars(self)

    def on_ranks(self, ranks: list[int]) -> "KernelFailure":
        self.origin["groups"] = {"rank": ranks}
        return self

    @property
    def first_line(self) -> str:
        return str(self).partition("\n")[0]

    def is_loud(self, device: str) -> bool:
        """Whether the kernel only raised, so that its caller knows, and has lost nothing. A bad access is worse."""
        return self.kind in (Kind.RAISED, Kind.REFUSED, Kind.UNAVAILABLE) and is_usable(device)

    def status(self, op: BaseOp) -> Status:
        if self.kind is Kind.OUT_OF_ROOM:
            return "inconclusive"
        if self.kind is Kind.UNAVAILABLE:
            return "unsupported"
        may_lack_a_backward = isinstance(op, Op) and op.backward_optional
        declined = self.kind is Kind.REFUSED or (self.kind is Kind.NO_BACKWARD and may_lack_a_backward)
        return "unsupported" if declined and not op.own_kernel else "fail"

    def fields(self) -> dict[str, Any]:
        """The fields of the row that reports this failure."""
        return {"kind": self.kind, "reason": str(self), **self.origin}


def no_backward(error: BaseException | None = None) -> KernelFailure:
    what = f"the kernel has no backward ({describe(error)})" if error else "the kernel's outputs carry no gradient"
    return KernelFailure(Kind.NO_BACKWARD, f"{what}. {_FORWARD_ONLY}", error=error)


def _last_frame(error: BaseException) -> TracebackType:
    last = error.__traceback__
    assert last is not None
    while last.tb_next:
        last = last.tb_next
    return last


def is_from_a_raise(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` statement raised it. Slips, and torch's C++ errors, surface elsewhere."""
    last = _last_frame(error)
    return last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]


def _is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` statement of the kernel's own raised it."""
    return is_from_a_raise(error) and not is_library(_last_frame(error).tb_frame.f_globals.get("__name__"))


def failure_from(error: BaseException, device: str) -> KernelFailure:
    if is_out_of_room(error):
        return KernelFailure(Kind.OUT_OF_ROOM, f"memory or disk ran out in the kernel: {describe(error)}", error=error)
    if device == "cpu" and needs_a_gpu(error):
        reason = f"it cannot run without a GPU: {describe(error).splitlines()[0]}"
        return KernelFailure(Kind.UNAVAILABLE, reason, error=error)
    if isinstance(error, NotImplementedError) and _is_deliberate(error):
        return KernelFailure(Kind.REFUSED, f"the kernel refused: {describe(error)}", error=error)
    if isinstance(error, RuntimeError | ValueError) and any(words in str(error) for words in _NO_BACKWARD):
        return no_backward(error)
    kind = Kind.BAD_MEMORY if any(isinstance(cause, OutOfBounds) for cause in causes(error)) else Kind.RAISED
    return KernelFailure(kind, f"the kernel raised: {describe(error)}", error=error)
