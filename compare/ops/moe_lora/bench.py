"""The MoE-LoRA benchmarks' floor, and their first peer: what one would write in plain torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...declare import Inputs, Peer
from .shards import WEIGHTS


def work(inputs: Inputs, backward: bool) -> tuple[float, float]:
    """Each routed pair meets every weight of its expert. Only the experts in use are read.

    With a frozen base, the backward does as much again, and then the factors' gradients.
    """
    ids, x = inputs["expert_ids"], inputs["input_data"]
    per_expert = sum(inputs[name][0].numel() for name in WEIGHTS)
    flops, size = 2 * ids.numel() * per_expert, len(ids.unique()) * per_expert * x.element_size() + 2 * x.nbytes
    if not backward:
        return flops, size
    factors = [inputs[name] for name in WEIGHTS if "lora" in name]
    return 2 * flops + 2 * ids.numel() * sum(f[0].numel() for f in factors), 2 * size + sum(f.nbytes for f in factors)


def grouped_mm(x: Tensor, expert_ids: Tensor, weights: Tensor, *parameters: Tensor, lora_alpha: float) -> Tensor:
    """Sort the pairs by expert, and multiply group by group. Every id must name an expert."""
    gate, up, down, gate_a, gate_b, up_a, up_b, down_a, down_b = parameters
    ids, order = expert_ids.flatten().int().sort()
    ends = torch.searchsorted(
        ids, torch.arange(len(gate), dtype=ids.dtype, device=x.device), right=True, out_int32=True
    )

    def project(rows: Tensor, W: Tensor, A: Tensor, B: Tensor) -> Tensor:
        low_rank = torch._grouped_mm(torch._grouped_mm(rows, A.mT, ends), B.mT, ends)
        return torch._grouped_mm(rows, W.mT, ends).float() + lora_alpha / A.shape[1] * low_rank.float()

    rows = x[order // expert_ids.shape[1]]
    hidden = torch.nn.functional.silu(project(rows, gate, gate_a, gate_b)) * project(rows, up, up_a, up_b)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    per_pair = project(hidden.to(x.dtype), down, down_a, down_b)[places.view(expert_ids.shape)]
    return (per_pair * weights[..., None]).sum(1).to(x.dtype)


def _compiled(inputs: Inputs) -> dict[str, Callable[..., Any]]:
    torch.compiler.reset()  # Each shape gets its own code, and there are more shapes than dynamo will keep.
    return {"": torch.compile(grouped_mm, fullgraph=True, dynamic=False)}


GROUPED_MM = Peer("compiled grouped_mm", _compiled)
