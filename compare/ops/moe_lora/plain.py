"""MoE-LoRA in plain torch, which the gate must not fail. It computes in fp32 and rounds its results.

It works piece by piece only so that the largest cases fit in memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_TOKENS = 65536


def moe_lora(
    x: Tensor, expert_ids: Tensor, weights: Tensor, *parameters: Any, lora_alpha: float | Sequence[float]
) -> Tensor:
    alphas = lora_alpha if isinstance(lora_alpha, Sequence) else [lora_alpha] * 3
    stacks = [() if p is None else p.unbind() for p in parameters]

    def project(rows: Tensor, which: int, e: int) -> Tensor:
        """`which` is 0 for gate, 1 for up and 2 for down."""
        base, (A, B) = rows @ stacks[which][e].float().T, stacks[3 + 2 * which : 5 + 2 * which]
        if not A:
            return base
        return base + alphas[which] / len(A[e]) * (rows @ A[e].float().T) @ B[e].float().T

    parts = []
    for rows, ids, shares in zip(*(y.split(_TOKENS) for y in (x, expert_ids, weights)), strict=True):
        rows, shares = rows.float(), shares.float()  # once, so that their gradients are summed in fp32 too
        y = torch.zeros_like(rows)
        used = sorted(set(ids.unique().tolist()) & set(range(len(parameters[0]))))
        for e in used or [0]:  # With no expert at all, y would not depend on the weights, and so have no backward.
            mine = (ids == e).any(1).nonzero()[:, 0]
            hidden = F.silu(project(rows[mine], 0, e)) * project(rows[mine], 1, e)
            y[mine] += shares[mine].where(ids[mine] == e, 0).sum(1, keepdim=True) * project(hidden, 2, e)
        parts.append(y.to(x.dtype))
    return torch.cat(parts)
