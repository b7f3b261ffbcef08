"""The checks of `moe_lora`'s arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..arguments import FLOATS, INTEGERS, autocast, expect
from .operands import PROJECTIONS, Operands

LARGEST_RANK = 128
WEIGHT_AXES = {
    "gate_proj": ("E", "I", "H"),
    "up_proj": ("E", "I", "H"),
    "down_proj": ("E", "H", "I"),
    "gate_lora_a": ("E", "r", "H"),
    "gate_lora_b": ("E", "I", "r"),
    "up_lora_a": ("E", "r", "H"),
    "up_lora_b": ("E", "I", "r"),
    "down_lora_a": ("E", "r", "I"),
    "down_lora_b": ("E", "H", "r"),
}


def check_weights(tensors: Mapping[str, Any], n: dict[str, int], like: Tensor | None) -> dict[str, int]:
    """Check the nine weights' shapes, and their dtypes and device if there is an input. Returns the adapters' ranks."""
    dtypes, device = (FLOATS, None) if like is None else ((like.dtype,), like.device)
    ranks = {}
    for name in PROJECTIONS:
        expect(f"{name}_proj", tensors.get(f"{name}_proj"), WEIGHT_AXES[f"{name}_proj"], n, dtypes, device)
    for name in PROJECTIONS:
        pair = (f"{name}_lora_a", f"{name}_lora_b")
        if any(factor not in tensors or tensors[factor] is not None for factor in pair):
            for factor in pair:
                expect(factor, tensors.get(factor), WEIGHT_AXES[factor], n, (*dtypes, torch.float32), device)
            ranks[pair[0]] = n.pop("r")
    return ranks


def _alphas(lora_alpha: Any) -> list[float]:
    several = isinstance(lora_alpha, tuple | list)
    if several and len(lora_alpha) != 3:
        raise ValueError(f"lora_alpha: expected one number, or three for gate, up and down, got {len(lora_alpha)}")
    for alpha in (alphas := lora_alpha if several else [lora_alpha] * 3):
        if isinstance(alpha, Tensor):
            raise TypeError("lora_alpha: expected a number, got a tensor. It gets no gradient: scale B to learn it.")
        if not isinstance(alpha, int | float):
            raise TypeError(f"lora_alpha: expected a number, got {type(alpha).__name__}")
    return [float(alpha) for alpha in alphas]


def validate(
    x: Operands, lora_alpha: float | Sequence[float], dy: Tensor | None = None
) -> tuple[Operands, list[float]]:
    """Return the operands as autocast passes them on, and each projection's alpha.

    Factors in fp32 stay so, which gives their gradients all of fp32's digits.
    """
    factors = (
        each if each is None or getattr(each, "dtype", None) == torch.float32 else autocast(each) for each in x[6:]
    )
    x = Operands(autocast(x.input_data), x.expert_ids, x.weights, *map(autocast, x[3:6]), *factors)
    n: dict[str, int] = {}
    expect("input_data", x.input_data, ["T", "H"], n, FLOATS, None)
    dtype, device = x.input_data.dtype, x.input_data.device
    expect("expert_ids", x.expert_ids, ["T", "k"], n, INTEGERS, device)
    expect("weights", x.weights, ["T", "k"], n, [torch.float32, dtype], device)
    for name, rank in check_weights(dict(zip(Operands._fields, x, strict=True)), n, x.input_data).items():
        if not 1 <= rank <= LARGEST_RANK:
            raise ValueError(f"{name}: expected a rank r from 1 to {LARGEST_RANK}, got {rank}")
    if dy is not None:
        expect("dy", dy, ["T", "H"], n, [dtype], device)
    if min(n["E"], n["I"], n["H"]) < 1:
        raise ValueError(f"gate_proj: expected E, I and H of at least 1, got shape {list(x.gate_proj.shape)}")
    if n["T"] * n["k"] > 2**30:
        raise ValueError(f"expert_ids: expected at most 2^30 entries, got shape {list(x.expert_ids.shape)}")
    return x, _alphas(lora_alpha)
