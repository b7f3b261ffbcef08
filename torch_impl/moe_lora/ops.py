"""MoE-LoRA in torch's autograd and dispatcher. A plain eager call skips the `torch.library` ops.

The ops' first arguments are the fields of `Operands`, in order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..eager import needs_gradient, unobserved
from ..no_backward import refuse_tangents
from .forward import Saved, new_saved
from .operands import Operands
from .runs import gradients, outputs

_COUNT = len(Operands._fields)
_OPERANDS = ", ".join(f"Tensor{'?' if '_lora_' in name else ''} {name}" for name in Operands._fields)
_ALPHAS = "float gate_alpha, float up_alpha, float down_alpha"
_SAVED = ", ".join(f"Tensor {name}" for name in Saved._fields)


def _unpacked(args: tuple[Any, ...]) -> tuple[Operands, list[float]]:
    """Return the operands, and each projection's alpha. One that is not given is the first."""
    alphas = [args[_COUNT] if alpha is None else alpha for alpha in (*args[_COUNT:], None, None)[:3]]
    return Operands(*args[:_COUNT]), alphas


@torch.library.custom_op(
    "kerntwin::moe_lora",
    mutates_args=(),
    schema=f"({_OPERANDS}, float lora_alpha, float? up_alpha=None, float? down_alpha=None) -> Tensor",
)
def inference_op(*args: Any) -> Tensor:
    return outputs(*_unpacked(args), keep=False)[0]


@torch.library.custom_op(
    "kerntwin::moe_lora_training",
    mutates_args=(),
    schema=f"({_OPERANDS}, {_ALPHAS}) -> ({', '.join(['Tensor'] * 5)})",
)
def training_op(*args: Any) -> tuple[Tensor, ...]:
    """Return y, and then the fields of `Saved`."""
    return tuple(outputs(*_unpacked(args), keep=True))


def _needed_gradients(*args: Any) -> list[Tensor]:
    *alphas, dy, needed = args[-5:]
    wanted = [name for name, asked in zip(Operands._fields, needed, strict=True) if asked]
    return gradients(Operands(*args[:_COUNT]), alphas, args[_COUNT:-5], dy, wanted)


@torch.library.custom_op(
    "kerntwin::moe_lora_backward",
    mutates_args=(),
    schema=f"({_OPERANDS}, {_SAVED}, {_ALPHAS}, Tensor dy, bool[] needed) -> Tensor[]",
)
def backward_op(*args: Any) -> list[Tensor]:
    """Return the gradients of the operands that are `needed`, in order."""
    return _needed_gradients(*args)


@inference_op.register_fake
def _(input_data: Tensor, *others: Any) -> Tensor:
    return input_data.new_empty(input_data.shape)


@training_op.register_fake
def _(*args: Any) -> tuple[Tensor, ...]:
    return args[0].new_empty(args[0].shape), *new_saved(Operands(*args[:_COUNT]), keep=True)


@backward_op.register_fake
def _(*args: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, asked in zip(args, args[-1], strict=False) if asked]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    saved = () if isinstance(output, Tensor) else output[1:]
    ctx.save_for_backward(*inputs[:_COUNT], *saved)
    ctx.alphas = [inputs[_COUNT] if alpha is None else alpha for alpha in inputs[_COUNT:]]
    ctx.mark_non_differentiable(*saved)
    ctx.set_materialize_grads(False)  # Otherwise autograd would fill zeros of the size of all that is saved.


def _gradients(ctx: Any, dy: Tensor | None, *unused: Tensor | None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * len(ctx.needs_input_grad)
    refuse_tangents("moe_lora", [dy])
    tensors = ctx.saved_tensors
    if len(tensors) == _COUNT:  # A graph that was traced for inference is being trained.
        tensors += training_op(*tensors, *ctx.alphas)[1:]
    # With gradients on, the op is what makes a second derivative raise.
    run = _needed_gradients if unobserved((dy, *tensors)) and not torch.is_grad_enabled() else backward_op
    found = iter(run(*tensors, *ctx.alphas, dy, ctx.needs_input_grad[:_COUNT]))
    return tuple(next(found) if asked else None for asked in ctx.needs_input_grad)


class _MoeLora(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *tensors, ctx.alphas = args
        y, *saved = outputs(Operands(*tensors), ctx.alphas, keep=True)
        ctx.save_for_backward(*tensors, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, *cotangents)


def _no_second_derivative(ctx: Any, *cotangents: Any) -> None:
    raise NotImplementedError("moe_lora has no second derivative.")


inference_op.register_autograd(_gradients, setup_context=_save)
training_op.register_autograd(_gradients, setup_context=_save)
backward_op.register_autograd(_no_second_derivative)


def call(x: Operands, alphas: Sequence[float]) -> Tensor:
    """Return y, for operands that have been checked."""
    refuse_tangents("moe_lora", x)
    training = needs_gradient(x)
    if unobserved(x):
        return _MoeLora.apply(*x, alphas) if training else outputs(x, alphas, keep=False)[0]
    return training_op(*x, *alphas)[0] if training else inference_op(*x, *alphas)
