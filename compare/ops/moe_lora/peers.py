"""Other people's MoE-LoRA kernels, with the arguments of `moe_lora`. Every id must name an expert."""

import functools
import importlib

import torch
from torch import Tensor

from ...declare import Inputs, Peer
from ...declare.case import Kernel

Settings = dict[str, Kernel]


def grouped_mm(x: Tensor, expert_ids: Tensor, weights: Tensor, *parameters: Tensor, lora_alpha: float) -> Tensor:
    """Sort the pairs by expert, and multiply group by group, as one would in plain torch."""
    gate, up, down, gate_a, gate_b, up_a, up_b, down_a, down_b = parameters
    ids, order = expert_ids.flatten().int().sort()
    ends = torch.searchsorted(
        ids, torch.arange(len(gate), dtype=ids.dtype, device=x.device), right=True, out_int32=True
    )

    def project(rows: Tensor, W: Tensor, A: Tensor, B: Tensor) -> Tensor:
        A, B = A.to(rows.dtype), B.to(rows.dtype)
        low_rank = torch._grouped_mm(torch._grouped_mm(rows, A.mT, ends), B.mT, ends)
        return torch._grouped_mm(rows, W.mT, ends).float() + lora_alpha / A.shape[1] * low_rank.float()

    rows = x[order // expert_ids.shape[1]]
    hidden = torch.nn.functional.silu(project(rows, gate, gate_a, gate_b)) * project(rows, up, up_a, up_b)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    per_pair = project(hidden.to(x.dtype), down, down_a, down_b)[places.view(expert_ids.shape)]
    return (per_pair * weights[..., None]).sum(1).to(x.dtype)


def _compiled_grouped_mm(inputs: Inputs) -> Settings:
    torch.compiler.reset()  # Each shape gets its own code, and there are more shapes than dynamo will keep.
    return {"": torch.compile(grouped_mm, fullgraph=True, dynamic=False)}


class _Interleaved(torch.autograd.Function):
    """Stands for weaving gate's and up's rows into one tensor, which has been done once, as at load time."""

    @staticmethod
    def forward(ctx: object, gate: Tensor, up: Tensor, woven: Tensor) -> Tensor:
        return woven.view_as(woven)

    @staticmethod
    def backward(ctx: object, cotangent: Tensor) -> tuple[Tensor, Tensor, None]:
        return cotangent[:, 0::2], cotangent[:, 1::2], None


def _sonic_moe(inputs: Inputs) -> Settings:
    """Return SonicMoE's top-k layer without its router. It has no adapters.

    It always computes the weights' gradients, so for a frozen base those two launches are taken out.
    """
    sonic, launches = (importlib.import_module(f"sonicmoe.functional{name}") for name in ("", ".backward"))
    woven = torch.stack([inputs["gate_proj"], inputs["up_proj"]], 2).flatten(1, 2)

    def kernel(x: Tensor, expert_ids: Tensor, weights: Tensor, *parameters: Tensor, lora_alpha: float) -> Tensor:
        (gate, up, down), (T, k), swiglu = parameters[:3], expert_ids.shape, sonic.ActivationType.SWIGLU
        for name in ("_up_projection_backward_weight", "_down_projection_backward_weight"):
            setattr(sonic, name, getattr(launches, name) if gate.requires_grad else lambda **unused: None)
        sizes = (len(gate), len(gate) + 1, T * k, T * k, T * k)
        counts, starts, *order = (x.new_empty(size, dtype=torch.int32) for size in sizes)
        sonic.TC_topk_router_metadata_triton(expert_ids.int(), len(gate), counts, starts, *order)
        first, second = _Interleaved.apply(gate, up, woven).permute(1, 2, 0), down.permute(1, 2, 0)
        inference = not torch.is_grad_enabled()
        hidden = sonic._UpProjection.apply(
            x, first, None, starts, T * k, k, *order, None, False, swiglu, inference, False
        )
        return sonic._DownProjection.apply(*hidden, second, None, weights, starts, T, k, *order, None, False, swiglu)

    return {"": kernel}


def _scattermoe(inputs: Inputs) -> Settings:
    """Return axolotl's ScatterMoE-LoRA, which takes each factor as one matrix, with the expert as the outer index."""
    library = importlib.import_module("axolotl.integrations.kernels.libs.scattermoe_lora")

    def kernel(
        x: Tensor, expert_ids: Tensor, weights: Tensor, *parameters: Tensor, lora_alpha: float, fused: bool
    ) -> Tensor:
        gate, up, down, gate_a, gate_b, up_a, up_b, down_a, down_b = parameters
        order = library.flatten_sort_count(expert_ids, len(gate))

        def project(rows: Tensor, W: Tensor, A: Tensor, B: Tensor, slots: int, **options: object) -> Tensor:
            factors = A.flatten(0, 1), B.transpose(0, 1).flatten(1), lora_alpha / A.shape[1]
            return library.parallel_linear_lora(
                rows, W.mT, slots, *order, *factors, use_fused_dX=fused, use_fused_gather=fused, **options
            )

        sides = ((gate, gate_a, gate_b), (up, up_a, up_b))
        g, u = (project(x, *side, expert_ids.shape[1], grouped_out=True) for side in sides)
        hidden = torch.nn.functional.silu(g) * u
        return project(hidden, down, down_a, down_b, 1, grouped_in=True, gates=weights.to(x.dtype))

    return {"": functools.partial(kernel, fused=False), "fused dX": functools.partial(kernel, fused=True)}


def _swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def _vllm(inputs: Inputs) -> Settings:
    """Return vLLM's fused MoE and LoRA, for one adapter in bf16. Its weights are packed once, as at load time."""
    import triton.language as tl

    moe = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    lora = importlib.import_module("vllm.lora.ops.triton_ops.fused_moe_lora_op")
    (T, k), (E, I, H), r = inputs["expert_ids"].shape, inputs["gate_proj"].shape, inputs["gate_lora_a"].shape[1]
    first, second = torch.cat([inputs["gate_proj"], inputs["up_proj"]], 1), inputs["down_proj"]
    A = [inputs[f"{name}_lora_a"][None] for name in ("gate", "up", "down")]
    B = [inputs[f"{name}_lora_b"][None] * (inputs["lora_alpha"] / r) for name in ("gate", "up", "down")]
    swiglu = torch.compile(_swiglu, dynamic=True)
    config = moe.try_get_optimal_moe_config(first.shape, second.shape, k, None, T)
    rows, columns, depth, group = (
        config[key] for key in ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")
    )
    rank, launch = 1 << (r - 1).bit_length(), (group, config.get("num_warps", 4), config.get("num_stages", 3), 1)
    shrink_and_expand = (rows, min(columns, rank), depth, *launch, rows, columns, max(16, min(depth, rank)), *launch)
    integers = functools.partial(torch.tensor, dtype=torch.int32, device=first.device)
    adapter_of_token, adapters, enabled, count = (
        integers([0] * T),
        integers([0, -1]),
        integers([1, 0]),
        integers([1]).cpu(),
    )

    def kernel(x: Tensor, expert_ids: Tensor, weights: Tensor, *parameters: Tensor, lora_alpha: float) -> Tensor:
        pairs, experts, padded = moe.moe_align_block_size(expert_ids, rows, E)

        def project(source: Tensor, W: Tensor, part: slice, weighted: bool) -> Tensor:
            out = x.new_empty((T, k, W.shape[1]))
            moe.invoke_fused_moe_triton_kernel(
                source, W, out, None, None, weights, pairs, experts, padded, weighted, 1 if weighted else k, config,
                tl.bfloat16, *[False] * 5,
            )  # fmt: skip
            lora.fused_moe_lora(
                out, source, A[part], B[part], weights, pairs[None], experts[None], padded, adapter_of_token, r, k,
                adapters, count, enabled, *shrink_and_expand, weighted,
            )  # fmt: skip
            return out

        hidden = swiglu(project(x, first, slice(2), False)).view(T * k, I)
        moe.ops.moe_sum(project(hidden, second, slice(2, 3), True), y := x.new_empty((T, H)))
        return y

    return {"": kernel}


GROUPED_MM = Peer("compiled grouped_mm", _compiled_grouped_mm)
SONIC_MOE = Peer("SonicMoE", _sonic_moe)
SCATTERMOE = Peer("axolotl's ScatterMoE-LoRA", _scattermoe)
VLLM = Peer("vLLM's fused MoE-LoRA", _vllm)
