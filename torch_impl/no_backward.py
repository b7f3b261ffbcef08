"""Forward-only ops: asking for a gradient raises, in eager and compiled code alike."""

from typing import Any

import torch
from torch import Tensor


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
