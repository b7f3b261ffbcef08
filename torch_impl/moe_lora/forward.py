"""The four launches of the forward: route, gate and up, down, combine."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..launch import ceil_div, dot_precision, on_device_of, pick, stages_that_fit, strided, tile_for
from .combine import combine_kernel
from .project import down_kernel, gate_up_kernel
from .route import route


class Operands(NamedTuple):
    input_data: Tensor
    expert_ids: Tensor
    weights: Tensor
    gate_proj: Tensor
    up_proj: Tensor
    down_proj: Tensor
    gate_lora_a: Tensor
    gate_lora_b: Tensor
    up_lora_a: Tensor
    up_lora_b: Tensor
    down_lora_a: Tensor
    down_lora_b: Tensor


class Tiling(NamedTuple):
    rows: int
    columns: int  # of all the base products in a program together
    depth: int
    warps: int
    stages: int


# From few rows per expert, where only the weights' traffic counts, to many, where the tensor cores do.
TILINGS = (Tiling(16, 128, 128, 4, 3), Tiling(64, 128, 64, 4, 4), Tiling(128, 256, 64, 8, 4))


def _gemm(kernel: Any, x: Operands, products: int, N: int, D: int, *args: Any) -> None:
    """Launch a grouped GEMM that forms `products` LoRA projections from D to N channels."""
    (E, R, _), P, item = x.gate_lora_a.shape, x.expert_ids.numel(), x.input_data.element_size()
    BM, columns, BD, warps, stages = pick(TILINGS, (P > 12 * E) + (P > 64 * E))
    ALL_R = tile_for(R)
    if item == 4:  # Three tf32 products keep two parts of each operand in registers.
        BM, columns, BD, stages = min(BM, 64), 64, 32, 2
    if ALL_R > 32:  # x A^T needs accumulators too.
        BM, columns, BD = min(BM, 64), min(columns, 128), min(BD, 64)
    BN, BD = tile_for(N, columns // products), tile_for(D, BD)
    row_tiles = P // BM + min(E, P)  # Each expert in use can end in one partial tile.
    kernel[(row_tiles * ceil_div(N, BN),)](
        *args, E, N=N, D=D, R=R, ALL_E=tile_for(E), ALL_R=ALL_R, BM=BM, BN=BN, BD=BD,
        PRECISION=dot_precision(x.input_data.dtype), num_warps=warps,
        num_stages=stages_that_fit(x.input_data.device, stages, (BM + products * (BN + ALL_R)) * BD * item, 8192),
    )  # fmt: skip


def forward(x: Operands, lora_alpha: float, trace: bool = False) -> dict[str, Tensor]:
    """y [T, H], and the stages [T, k, ...]. `gate` and `up` are stored in a trace only."""
    data = x.input_data
    (T, slots), (E, I, H) = x.expert_ids.shape, x.gate_proj.shape
    scaling = lora_alpha / x.gate_lora_a.shape[1]
    with on_device_of(data):
        new = data.new_zeros if trace else data.new_empty  # A trace shows skipped pairs as zeros.
        gate, up = (new((T, slots, I if trace else 0), dtype=torch.float32) for _ in range(2))
        hidden, down, y = new((T, slots, I)), new((T, slots, H)), data.new_empty((T, H))
        ids = x.expert_ids.contiguous()
        if ids.numel():
            routing = (*route(ids, E), scaling)
            inputs = (data, x.gate_proj, x.gate_lora_a, x.gate_lora_b, x.up_proj, x.up_lora_a, x.up_lora_b)
            _gemm(gate_up_kernel, x, 2, I, H, *map(strided, inputs), hidden, gate, up, int(trace), slots, *routing)
            weights = map(strided, (x.down_proj, x.down_lora_a, x.down_lora_b))
            _gemm(down_kernel, x, 1, H, I, hidden, *weights, down, *routing)
        BH = tile_for(H, 512)
        BT = 2048 // BH
        combine_kernel[(ceil_div(T, BT) * ceil_div(H, BH),)](down, ids, strided(x.weights), y, T, slots, E, H, BT, BH)
    return {"gate": gate, "up": up, "hidden": hidden, "down": down, "y": y}
