"""The launches of the forward: route, gate and up, down, combine."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..launch import aligned, card, ceil_div, dot_precision, on_device_of, pick, stages_that_fit, strided, tile_for
from .combine import combine_kernel
from .project import low_rank_kernel, project_kernel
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
    low_rank_apart: bool  # Beside a product that keeps the tensor cores busy, x A^T costs more than a pass of its own.


# For few rows per expert, where only the weights' traffic counts, and for many, where the tensor cores do.
TILINGS = (Tiling(64, 128, 64, 4, 4, False), Tiling(128, 256, 64, 8, 4, True))


def _project(
    rows: Tensor, projections: Sequence[Sequence[Tensor]], out: Tensor, own: Sequence[Any], routing: Sequence[Any]
) -> None:
    """Launch one or two projections (W, A, B). `out` is [T, k, channels]; `own` follows it as arguments."""
    (E, N, D), R, ways = projections[0][0].shape, projections[0][1].shape[1], len(projections)
    P, item, ALL_R = out.shape[0] * out.shape[1], rows.element_size(), tile_for(ways * R)
    BM, columns, BD, warps, stages, apart = pick(TILINGS, int(P > 64 * E))
    if item == 4:  # Three tf32 products keep two parts of each operand in registers.
        BM, columns, BD, stages = 64, 64, 32, 2
    operands = (strided(rows), tuple(tuple(map(strided, each)) for each in projections))
    shared = {"D": D, "R": R, "ALL_E": tile_for(E), "ALL_R": ALL_R, "PRECISION": dot_precision(rows.dtype)}

    def row_tiles(size: int) -> int:
        return P // size + min(E, P)  # Each expert in use can end in one partial tile.

    low = None
    if apart or ALL_R > 32:
        low = rows.new_empty((P, ALL_R), dtype=torch.float32)
        depth = tile_for(D, (256 if ALL_R <= 32 else 64) // item)
        low_rank_kernel[(row_tiles(64),)](*operands, low, *routing, E, BM=64, BD=depth, num_stages=3, **shared)
    BN, BD = tile_for(N, columns // ways), tile_for(D, BD)
    stages = stages_that_fit(rows.device, stages, (BM + ways * BN + ALL_R * (low is None)) * BD * item, 8192)
    bulk: list[TensorDescriptor | None] = [None, None]
    if apart and item == 2 and card(rows.device).hopper and all(aligned(W) for W, _, _ in projections):
        bulk[:ways] = (TensorDescriptor.from_tensor(W, [1, BN, BD]) for W, _, _ in projections)
    project_kernel[(row_tiles(BM) * ceil_div(N, BN),)](
        *operands, *bulk, low, out, *own, *routing, E, N=N, BM=BM, BN=BN, BD=BD, num_warps=warps, num_stages=stages,
        **shared,
    )  # fmt: skip


def forward(x: Operands, lora_alpha: float, trace: bool = False) -> dict[str, Tensor]:
    """y [T, H] and, in a trace, the stages [T, k, ...]."""
    data = x.input_data
    (T, slots), (E, I, H) = x.expert_ids.shape, x.gate_proj.shape
    scaling = lora_alpha / x.gate_lora_a.shape[1]
    with on_device_of(data):
        new = data.new_zeros if trace else data.new_empty  # A trace shows skipped pairs as zeros.
        both = new((T, slots, 2, I if trace else 0), dtype=torch.float32)
        hidden, down, y = new((T, slots, I)), new((T, slots, H)), data.new_empty((T, H))
        ids = x.expert_ids.contiguous()
        if ids.numel():
            routing = route(ids, E)
            gate, up = (x.gate_proj, x.gate_lora_a, x.gate_lora_b), (x.up_proj, x.up_lora_a, x.up_lora_b)
            _project(data, [gate, up], hidden, (both, int(trace), scaling), (slots, *routing))
            last = (x.down_proj, x.down_lora_a, x.down_lora_b)
            _project(hidden.flatten(0, 1), [last], down, (None, 0, scaling), (1, *routing))
        BH = tile_for(H, 512)
        BT = 2048 // BH
        combine_kernel[(ceil_div(T, BT) * ceil_div(H, BH),)](down, ids, strided(x.weights), y, T, slots, E, H, BT, BH)
    stages = {"gate": both[:, :, 0], "up": both[:, :, 1], "hidden": hidden, "down": down} if trace else {}
    return stages | {"y": y}
