"""How `kerntwin replay` reads, examines and shrinks a MoE-LoRA dump."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_impl import shard_moe_lora
from torch_impl.moe_lora.operands import Operands
from torch_impl.moe_lora.validate import validate

from ...declare import Findings, Inputs, Op, Replay
from ...dumps.entries import Entries
from ...errors import BadInput
from ...row import Row
from ..moe_replay import alphas_of, expert_loads, routed_slots, stage_trace, tokens_per_expert, weight_statistics
from .shards import BASE, WEIGHTS, check_shards

_LARGEST_TRAINED_BASE = 2**24


_ALIASES = {
    "input_data": ("hidden_states", "x", "input"),
    "expert_ids": ("topk_ids", "topk_idx", "topk_indices", "top_k_index", "selected_experts"),
    "weights": ("topk_weights", "topk_weight", "top_k_weights", "routing_weights"),
    "lora_alpha": ("alpha",),
    "gate_up_proj": ("w13", "w13_weight"),
    "down_proj": ("w2_weight",),
}
_FUSED = "gate_up_proj"


def _weights(entries: Entries, dtype: torch.dtype) -> Inputs:
    """A factor may be in fp32, or None. One that is absent is an error, since it may only have another name."""
    found: Inputs = {}
    if _FUSED in entries and "gate_proj" not in entries:
        both = entries.tensor(_FUSED, dtype, stacked=True)
        if both.ndim != 3 or both.shape[1] % 2:
            raise BadInput(f"{_FUSED}: expected shape [E, 2I, H], got {list(both.shape)}")
        found["gate_proj"], found["up_proj"] = both.chunk(2, 1)
        entries.note(f"{_FUSED} was split into gate_proj, its first half, and up_proj")
    for name in (name for name in WEIGHTS if name not in found):
        own = torch.float32 if "lora" in name and entries.dtype(name) == torch.float32 else dtype
        found[name] = None if "lora" in name and entries.is_none(name) else entries.tensor(name, own, stacked=True)
    return {name: found[name] for name in WEIGHTS}


def _alpha(entries: Entries) -> Inputs:
    raw = entries.raw("lora_alpha")
    raw = raw.tolist() if isinstance(raw, Tensor) and raw.shape == (3,) else raw
    return {"lora_alpha": tuple(raw)} if isinstance(raw, list | tuple) else entries.scalars(["lora_alpha"], float)


def _arguments(op: Op, entries: Entries) -> tuple[Op, Inputs]:
    dtype = entries.working_dtype("input_data")
    by_token = ("input_data", "expert_ids", "weights", "y")
    if batched := [name for name in by_token[:3] if entries.tensor(name).ndim > 2]:
        note = f"the leading axes of {', '.join(batched)} were joined into one axis of tokens"
        entries.reshape(by_token, lambda x: x.flatten(0, -2) if x.ndim > 2 else x, note)
    ids = entries.tensor("expert_ids")
    inputs: Inputs = {
        "input_data": entries.tensor("input_data", dtype),
        "expert_ids": ids if ids.is_floating_point() else ids.long(),
    }
    weights = entries.tensor("weights")
    inputs["weights"] = weights if weights.dtype == dtype else weights.float()
    inputs |= _weights(entries, dtype)
    alpha = _alpha(entries)
    validate(Operands(**inputs), alpha.get("lora_alpha", 1.0))
    actual = dict(zip(("expert_num", "intermediate_size", "hidden_size"), inputs["gate_proj"].shape, strict=True))
    actual["num_experts_per_tok"] = ids.shape[1]
    for name, stated in entries.scalars(actual, float).items():
        if stated != actual[name]:
            raise BadInput(f"{name} is {stated:g}, but the tensors' shapes give {actual[name]}")
    if not all(map(math.isfinite, alphas_of(alpha))):
        raise BadInput("the dump has no finite lora_alpha, and it cannot be guessed: add --set lora_alpha=VALUE")
    return op, inputs | alpha


def _reads(inputs: Inputs) -> dict[str, Tensor]:
    """A token that goes to no expert is not read, and neither are the weights of an expert that gets no token."""
    slots = routed_slots(inputs)
    tokens, experts = slots.any(1, keepdim=True), expert_loads(inputs)[:, None, None] > 0
    return {"input_data": tokens, "dy": tokens, "weights": slots} | dict.fromkeys(WEIGHTS, experts)


def _investigate(inputs: Inputs, evidence: bool) -> Findings:
    trace = stage_trace(inputs)
    # A kernel holds these in the working dtype; the two terms of a projection's sum can stay in fp32.
    held = [row for row in trace.rows if not row[0].endswith(("GEMM", "output"))]
    peaks = {
        f"{step.removesuffix(': sum')} (expert {expert})": math.inf if peak is None else peak
        for step, peak, expert, _ in held
    }
    if not evidence:
        return Findings(peaks=peaks)
    return Findings(peaks=peaks, tables=[tokens_per_expert(inputs), weight_statistics(inputs), trace])


def _case(inputs: Inputs) -> dict[str, Any]:
    """The base's gradients are judged if they are small. In fp64, with their budgets, a real layer's take 30 GiB."""
    return {"frozen": BASE} if inputs["gate_proj"].numel() > _LARGEST_TRAINED_BASE else {}


def _mend(before: Inputs, inputs: Inputs, axis: str, part: slice) -> tuple[Inputs, bool]:
    if axis != "expert":
        return inputs, axis == "token"
    kept = (inputs["expert_ids"] >= part.start) & (inputs["expert_ids"] < part.stop)
    ids = torch.where(kept, inputs["expert_ids"] - part.start, -1)
    return inputs | {"expert_ids": ids}, torch.equal(kept, routed_slots(before))


def _partition(inputs: Inputs, ranks: int) -> tuple[list[Row], list[Inputs]]:
    """Split the weights over this many ranks. The rows say whether every shard is the right slice."""
    try:
        shards = [shard_moe_lora(inputs, rank, ranks) for rank in range(ranks)]
    except ValueError as error:
        raise BadInput(f"--tp {ranks}: {error}") from error
    return check_shards(inputs, shards).rows, shards


REPLAY = Replay(
    arguments=_arguments,
    case=_case,
    reads=_reads,
    investigate=_investigate,
    shrinks=("token", "expert", "slot", "intermediate", "hidden"),
    mend=_mend,
    partition=_partition,
    aliases=_ALIASES,
)
