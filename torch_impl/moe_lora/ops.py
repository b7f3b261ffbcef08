"""The launchers as `torch.library` ops. Their first arguments are the fields of `Operands`, in order."""

import math
from typing import Any

import torch
from torch import Tensor

from ..no_backward import refuse_tangents
from .backward import backward
from .forward import Saved, forward, new_saved
from .operands import Operands

_COUNT = len(Operands._fields)
_OPERANDS = ", ".join(f"Tensor{'?' if '_lora_' in name else ''} {name}" for name in Operands._fields)
_ALPHAS = "float gate_alpha, float up_alpha, float down_alpha"
_SAVED = ", ".join(f"Tensor {name}" for name in Saved._fields)


def _unpacked(args: tuple[Any, ...]) -> tuple[Operands, list[float]]:
    """The operands, and each projection's alpha. One that is not given is the first."""
    alphas = [args[_COUNT] if alpha is None else alpha for alpha in (*args[_COUNT:], None, None)[:3]]
    if not all(map(math.isfinite, alphas)):
        raise ValueError(f"lora_alpha: expected a finite number, got {next(x for x in alphas if not math.isfinite(x))}")
    return Operands(*args[:_COUNT]), alphas


@torch.library.custom_op(
    "kerntwin::moe_lora",
    mutates_args=(),
    schema=f"({_OPERANDS}, float lora_alpha, float? up_alpha=None, float? down_alpha=None) -> Tensor",
)
def inference_op(*args: Any) -> Tensor:
    x, alphas = _unpacked(args)
    return forward(x, alphas, new_saved(x, keep=False))


@torch.library.custom_op(
    "kerntwin::moe_lora_training",
    mutates_args=(),
    schema=f"({_OPERANDS}, {_ALPHAS}) -> ({', '.join(['Tensor'] * 5)})",
)
def training_op(*args: Any) -> tuple[Tensor, ...]:
    """y, and then the fields of `Saved`."""
    x, alphas = _unpacked(args)
    saved = new_saved(x, keep=True)
    return forward(x, alphas, saved), *saved


@torch.library.custom_op(
    "kerntwin::moe_lora_backward",
    mutates_args=(),
    schema=f"({_OPERANDS}, {_SAVED}, {_ALPHAS}, Tensor dy, bool[] needed) -> Tensor[]",
)
def backward_op(*args: Any) -> list[Tensor]:
    """The gradients of the operands that are `needed`, in order."""
    x, saved, (*alphas, dy, needed) = Operands(*args[:_COUNT]), Saved(*args[_COUNT:-5]), args[-5:]
    wanted = [name for name, asked in zip(Operands._fields, needed, strict=True) if asked]
    found = backward(x, alphas, saved, dy, wanted)
    return [found[name] for name in wanted]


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
    found = iter(backward_op(*tensors, *ctx.alphas, dy, ctx.needs_input_grad[:_COUNT]))
    return tuple(next(found) if asked else None for asked in ctx.needs_input_grad)


def _no_second_derivative(ctx: Any, *cotangents: Any) -> None:
    raise NotImplementedError("moe_lora has no second derivative.")


inference_op.register_autograd(_gradients, setup_context=_save)
training_op.register_autograd(_gradients, setup_context=_save)
backward_op.register_autograd(_no_second_derivative)
