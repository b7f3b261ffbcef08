"""Asking an op for a derivative that it lacks raises, in eager and compiled code alike."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


@torch.library.custom_op("kerntwin::refuse_backward", mutates_args=())
def _refuse(cotangent: Tensor, like: Tensor, message: str) -> Tensor:
    raise NotImplementedError(message)


@_refuse.register_fake
def _(cotangent: Tensor, like: Tensor, message: str) -> Tensor:
    return torch.empty_like(like)


def refuse_backward(op: Any, message: str) -> None:
    """Give `op` a backward that raises `message` when it runs.

    torch.compile traces the backward as soon as an input requires a gradient. Raising from inside an op lets that
    succeed, so a compiled forward works on parameters too.
    """

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.inputs = [(x.shape, x.dtype) if isinstance(x, Tensor) else (None, None) for x in inputs]

    def backward(ctx: Any, cotangent: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(
            _refuse(cotangent, cotangent.new_empty((), dtype=dtype).expand(shape), message) if needed else None
            for needed, (shape, dtype) in zip(ctx.needs_input_grad, ctx.inputs, strict=True)
        )

    op.register_autograd(backward, setup_context=save)


def refuse_tangents(name: str, inputs: Iterable[Any]) -> None:
    """Raise if an input carries a forward-mode tangent. torch would give a custom op's result a tangent of zero."""
    if forward_ad._current_level < 0:
        return
    for x in inputs:
        if isinstance(x, Tensor) and x.is_floating_point() and _may_have_tangent(x):
            raise NotImplementedError(f"{name} has no forward-mode derivative, which jvp, jacfwd and dual tensors need")


def _may_have_tangent(x: Tensor) -> bool:
    # Under nested transforms, such as jvp of grad, the tangent is hidden beneath the innermost wrapper.
    wrapped = not torch.compiler.is_compiling() and torch._C._functorch.is_functorch_wrapped_tensor(x)
    return wrapped or forward_ad.unpack_dual(x).tangent is not None
