"""MoE-LoRA in plain torch, which the gate must not fail. It computes in fp32 and rounds its results.

It works piece by piece only so that the largest cases fit in memory.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_TOKENS = 65536


def moe_lora(x: Tensor, expert_ids: Tensor, weights: Tensor, *parameters: Tensor, lora_alpha: float) -> Tensor:
    def project(rows: Tensor, W: Tensor, A: Tensor, B: Tensor) -> Tensor:
        return rows @ W.float().T + lora_alpha / len(A) * (rows @ A.float().T) @ B.float().T

    parts = []
    for rows, ids, shares in zip(*(y.split(_TOKENS) for y in (x, expert_ids, weights)), strict=True):
        y = torch.zeros_like(rows, dtype=torch.float32)
        for e in set(ids.unique().tolist()) & set(range(len(parameters[0]))):
            gate, up, down, gate_a, gate_b, up_a, up_b, down_a, down_b = (p[e] for p in parameters)
            mine = (ids == e).any(1).nonzero()[:, 0]
            h = rows[mine].float()
            h = F.silu(project(h, gate, gate_a, gate_b)) * project(h, up, up_a, up_b)
            y[mine] += (shares[mine].float() * (ids[mine] == e)).sum(1, keepdim=True) * project(h, down, down_a, down_b)
        parts.append(y.to(x.dtype))
    return torch.cat(parts)
