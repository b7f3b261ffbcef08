"""Replaying a MoE-LoRA dump, and the analyses behind it. They take the arguments of `moe_lora` as a dict."""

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
from ...result import Table, fold
from ...row import Row
from .shards import BASE, PROJECTIONS, WEIGHTS, check_shards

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


def _alphas(x: Inputs) -> tuple[float, ...]:
    """Of gate, up and down."""
    alpha = x.get("lora_alpha", math.nan)
    return tuple(alpha) if isinstance(alpha, list | tuple) else (alpha,) * 3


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
    if not all(map(math.isfinite, _alphas(alpha))):
        raise BadInput("the dump has no finite lora_alpha, and it cannot be guessed: add --set lora_alpha=VALUE")
    return op, inputs | alpha


def _routed(x: Inputs) -> Tensor:
    return (x["expert_ids"] >= 0) & (x["expert_ids"] < len(x["gate_proj"]))


def _load(x: Inputs) -> Tensor:
    return torch.bincount(x["expert_ids"][_routed(x)], minlength=len(x["gate_proj"]))


def _reads(x: Inputs) -> dict[str, Tensor]:
    tokens = dict.fromkeys(("input_data", "dy"), _routed(x).any(1, keepdim=True)) | {"weights": _routed(x)}
    return tokens | dict.fromkeys(WEIGHTS, _load(x)[:, None, None] > 0)


def tokens_per_expert(x: Inputs) -> Table:
    load = _load(x).tolist()
    rows = [[count, fold(e for e, n in enumerate(load) if n == count)] for count in sorted(set(load), reverse=True)]
    return Table(f"Tokens per expert ({int((~_routed(x)).sum())} slots skipped)", ["tokens", "experts"], rows)


def weight_statistics(x: Inputs) -> Table:
    """For each weight and expert, outliers first: values that are not finite, then a size unlike the other experts'."""
    rows, load = [], _load(x).tolist()
    for name in (name for name in WEIGHTS if x[name] is not None):
        figures = []
        for w in x[name]:
            finite = w.isfinite()
            clean = w.float().nan_to_num_(0, 0, 0)
            deviation, mean = torch.std_mean(clean, correction=0)
            counts = w.numel() - w.count_nonzero(), w.numel() - finite.count_nonzero()
            figures.append(torch.stack([y.double() for y in (*clean.aminmax(), mean, deviation, *counts)]))
        table = torch.stack(figures).cpu()
        size = torch.maximum(-table[:, 0], table[:, 1]).clamp(min=1e-45).log()
        oddness = (size - size.median()).abs().tolist()
        for e, (*moments, zeros, bad) in enumerate(table.tolist()):
            rows.append(((bad > 0, oddness[e]), [name, e, load[e], *moments, int(zeros), int(bad)]))
    columns = ["weight", "expert", "tokens", "min", "max", "mean", "deviation", "zeros", "non-finite"]
    return Table(
        "Weights by expert, outliers first", columns, [row for _, row in sorted(rows, key=lambda x: x[0], reverse=True)]
    )


def stage_trace(x: Inputs) -> Table:
    """Each step of the forward in fp64, over the experts in use: its largest value, and where it is not finite."""
    peaks: dict[str, list[Tensor]] = {}

    def note(step: str, value: Tensor) -> Tensor:
        peaks.setdefault(step, []).append(value.abs().max())
        return value

    def project(name: str, rows: Tensor, e: int) -> Tensor:
        total = note(f"{name}: base GEMM", rows @ x[f"{name}_proj"][e].double().T)
        if x[f"{name}_lora_a"] is not None:
            A, B = (x[f"{name}_lora_{factor}"][e].double() for factor in "ab")
            low_rank, alpha = note(f"{name}: x A^T", rows @ A.T), _alphas(x)[PROJECTIONS.index(name)]
            total = total + note(f"{name}: LoRA output", alpha / len(A) * low_rank @ B.T)
        return note(f"{name}: sum", total)

    experts = _load(x).nonzero().flatten().tolist()
    for e in experts:
        rows = x["input_data"][(x["expert_ids"] == e).any(1)].double()
        project(
            "down", note("activation", torch.nn.functional.silu(project("gate", rows, e)) * project("up", rows, e)), e
        )
    table = []
    for step, values in peaks.items():
        found = torch.stack(values).cpu()
        worst = int(found.nan_to_num(-1, -1).argmax())
        table.append(
            [
                step,
                float(found[worst]),
                experts[worst],
                fold(e for e, y in zip(experts, found, strict=True) if not y.isfinite()),
            ]
        )
    return Table("Stages in fp64", ["stage", "largest value", "in expert", "not finite in experts"], table)


def _investigate(x: Inputs, evidence: bool) -> Findings:
    trace = stage_trace(x)
    # A kernel holds these in the working dtype; the two terms of a projection's sum can stay in fp32.
    held = [row for row in trace.rows if not row[0].endswith(("GEMM", "output"))]
    peaks = {
        f"{step.removesuffix(': sum')} (expert {expert})": math.inf if peak is None else peak
        for step, peak, expert, _ in held
    }
    return Findings(peaks=peaks, tables=[tokens_per_expert(x), weight_statistics(x), trace] if evidence else [])


def _case(x: Inputs) -> dict[str, Any]:
    """The base's gradients are judged if they are small. In fp64, with their budgets, a real layer's take 30 GiB."""
    return {"frozen": BASE} if x["gate_proj"].numel() > _LARGEST_TRAINED_BASE else {}


def _mend(before: Inputs, x: Inputs, axis: str, part: slice) -> tuple[Inputs, bool]:
    if axis != "expert":
        return x, axis == "token"
    kept = (x["expert_ids"] >= part.start) & (x["expert_ids"] < part.stop)
    return x | {"expert_ids": torch.where(kept, x["expert_ids"] - part.start, -1)}, torch.equal(kept, _routed(before))


def _partition(x: Inputs, ranks: int) -> tuple[list[Row], list[Inputs]]:
    """That the weights split over this many ranks, and that every shard is the right slice."""
    try:
        shards = [shard_moe_lora(x, rank, ranks) for rank in range(ranks)]
    except ValueError as error:
        raise BadInput(f"--tp {ranks}: {error}") from error
    return check_shards(x, shards).rows, shards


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
