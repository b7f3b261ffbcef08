"""The public MoE-LoRA function and its `torch.library` op."""

import math
from typing import Any

import torch
from torch import Tensor

from ..arguments import FLOATS, INTEGERS, autocast, expect
from ..no_backward import refuse_backward
from .forward import Operands, forward
from .shards import WEIGHT_AXES

LARGEST_RANK = 128
_SCHEMA = f"({', '.join(f'Tensor {name}' for name in Operands._fields)}, float lora_alpha) -> Tensor"


@torch.library.custom_op("kerntwin::moe_lora", mutates_args=(), schema=_SCHEMA)
def _moe_lora(*args: Any) -> Tensor:
    if not math.isfinite(args[-1]):
        raise ValueError(f"lora_alpha: expected a finite number, got {args[-1]}")
    return forward(Operands(*args[:-1]), args[-1])["y"]


@_moe_lora.register_fake
def _(input_data: Tensor, *others: Any) -> Tensor:
    return input_data.new_empty(input_data.shape)


refuse_backward(_moe_lora, "moe_lora has no backward yet. Call it under torch.no_grad(), or detach its result.")


def validate(
    input_data: Tensor, expert_ids: Tensor, weights: Tensor, *parameters: Tensor, lora_alpha: float
) -> Operands:
    x = Operands(autocast(input_data), expert_ids, weights, *[autocast(w) for w in parameters])
    n: dict[str, int] = {}
    expect("input_data", x.input_data, ["T", "H"], n, FLOATS, None)
    dtype, device = x.input_data.dtype, x.input_data.device
    expect("expert_ids", expert_ids, ["T", "k"], n, INTEGERS, device)
    expect("weights", weights, ["T", "k"], n, [torch.float32, dtype], device)
    for name, axes in WEIGHT_AXES.items():
        expect(name, getattr(x, name), axes, n, [dtype], device)
    if min(n["E"], n["I"], n["H"]) < 1:
        raise ValueError(f"gate_proj: expected E, I and H of at least 1, got shape {list(x.gate_proj.shape)}")
    if not 1 <= n["r"] <= LARGEST_RANK:
        raise ValueError(f"gate_lora_a: expected a rank r from 1 to {LARGEST_RANK}, got {n['r']}")
    if n["T"] * n["k"] > 2**30:
        raise ValueError(f"expert_ids: expected at most 2^30 entries, got shape {list(expert_ids.shape)}")
    if not isinstance(lora_alpha, int | float):
        raise TypeError(f"lora_alpha: expected a number, got {type(lora_alpha).__name__}")
    return x


def moe_lora(
    input_data: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_proj: Tensor,
    up_proj: Tensor,
    down_proj: Tensor,
    gate_lora_a: Tensor,
    gate_lora_b: Tensor,
    up_lora_a: Tensor,
    up_lora_b: Tensor,
    down_lora_a: Tensor,
    down_lora_b: Tensor,
    *,
    lora_alpha: float,
) -> Tensor:
    """y[t] = sum over slots s of weights[t, s] * down(silu(gate(x[t])) * up(x[t])), with expert expert_ids[t, s].

    Each projection is x W^T + (lora_alpha / r) (x A^T) B^T. Weights are read in place, whatever their strides.
    There is no backward.

    Args:
        input_data: [T, H], in bf16, fp16 or fp32. All nine weights have its dtype.
        expert_ids: [T, k], int32 or int64. An id outside 0..E-1 contributes exactly zero.
        weights: [T, k], in fp32 or the input's dtype. They are not renormalised.
        gate_proj, up_proj: [E, I, H].
        down_proj: [E, H, I].
        gate_lora_a, up_lora_a: [E, r, H], with r from 1 to 128.
        gate_lora_b, up_lora_b: [E, I, r].
        down_lora_a: [E, r, I].
        down_lora_b: [E, H, r].

    Returns:
        [T, H] in the input's dtype.
    """
    x = validate(
        input_data, expert_ids, weights, gate_proj, up_proj, down_proj,
        gate_lora_a, gate_lora_b, up_lora_a, up_lora_b, down_lora_a, down_lora_b, lora_alpha=lora_alpha,
    )  # fmt: skip
    return _moe_lora(*x, float(lora_alpha))


@torch.no_grad()
def moe_lora_stages(*tensors: Tensor, lora_alpha: float, **named: Tensor) -> dict[str, Tensor]:
    """Run the kernels of `moe_lora` on its arguments, and return what each stage produced.

    `gate`, `up` and `hidden` are [T, k, I], `down` is [T, k, H] and `y` is [T, H]. Skipped slots hold zeros.
    """
    return forward(validate(*Operands(*tensors, **named), lora_alpha=lora_alpha), float(lora_alpha), trace=True)
