"""The analyses of a MoE-LoRA dump. Each takes the arguments of `moe_lora` as a dict."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..declare import Inputs
from ..result import Table, fold

_PROJECTIONS = ("gate", "up", "down")
_WEIGHTS = [f"{name}_proj" for name in _PROJECTIONS] + [f"{name}_lora_{x}" for name in _PROJECTIONS for x in "ab"]


def alphas_of(inputs: Inputs) -> tuple[float, ...]:
    """The LoRA alpha of gate, up and down. Each is NaN if the inputs have none."""
    alpha = inputs.get("lora_alpha", math.nan)
    return tuple(alpha) if isinstance(alpha, list | tuple) else (alpha,) * 3


def routed_slots(inputs: Inputs) -> Tensor:
    """A mask [T, k] of the slots that name an expert which exists."""
    return (inputs["expert_ids"] >= 0) & (inputs["expert_ids"] < len(inputs["gate_proj"]))


def expert_loads(inputs: Inputs) -> Tensor:
    """How many slots name each expert."""
    return torch.bincount(inputs["expert_ids"][routed_slots(inputs)], minlength=len(inputs["gate_proj"]))


def tokens_per_expert(inputs: Inputs) -> Table:
    """Show how the tokens are spread over the experts.

    Args:
        inputs: The arguments of `moe_lora`, by name.

    Returns:
        A table with a row for each load, and the experts that have it.

    Example:
        >>> from compare.ops import moe_replay
        >>> table = moe_replay.tokens_per_expert(compare.load_dump("moe.pt"))
    """
    loads, skipped = expert_loads(inputs).tolist(), int((~routed_slots(inputs)).sum())
    rows = [
        [count, fold(expert for expert, load in enumerate(loads) if load == count)]
        for count in sorted(set(loads), reverse=True)
    ]
    return Table(f"Tokens per expert ({skipped} slots skipped)", ["tokens", "experts"], rows)


def _statistics(weight: Tensor) -> Tensor:
    """The least, largest, mean and deviation of its finite values, and the counts of zeros and of other values."""
    clean = weight.float().nan_to_num(0, 0, 0)
    deviation, mean = torch.std_mean(clean, correction=0)
    counts = weight.numel() - weight.count_nonzero(), weight.numel() - weight.isfinite().count_nonzero()
    return torch.stack([figure.double() for figure in (*clean.aminmax(), mean, deviation, *counts)])


def weight_statistics(inputs: Inputs) -> Table:
    """Describe each expert's weights.

    Args:
        inputs: The arguments of `moe_lora`, by name.

    Returns:
        A table with a row for each weight and expert. Those with values that are not finite come first, and then those
        whose size is least like the other experts'.

    Example:
        >>> from compare.ops import moe_replay
        >>> oddest = moe_replay.weight_statistics(compare.load_dump("moe.pt")).rows[0]
    """
    ranked, loads = [], expert_loads(inputs).tolist()
    for name in _WEIGHTS:
        if inputs[name] is None:
            continue
        figures = torch.stack([_statistics(weight) for weight in inputs[name]]).cpu()
        size = torch.maximum(-figures[:, 0], figures[:, 1]).clamp(min=1e-45).log()
        oddness = (size - size.median()).abs().tolist()
        for expert, (*moments, zeros, not_finite) in enumerate(figures.tolist()):
            row = [name, expert, loads[expert], *moments, int(zeros), int(not_finite)]
            ranked.append(((not_finite > 0, oddness[expert]), row))
    ranked.sort(key=lambda pair: pair[0], reverse=True)
    columns = ["weight", "expert", "tokens", "min", "max", "mean", "deviation", "zeros", "non-finite"]
    return Table("Weights by expert, outliers first", columns, [row for _, row in ranked])


def stage_trace(inputs: Inputs) -> Table:
    """Run each step of the forward in fp64, for each expert that is in use.

    Args:
        inputs: The arguments of `moe_lora`, by name.

    Returns:
        A table with each step's largest value, the expert that has it, and the experts in which it is not finite.

    Example:
        >>> from compare.ops import moe_replay
        >>> table = moe_replay.stage_trace(compare.load_dump("moe.pt") | {"lora_alpha": 16})
    """
    peaks: dict[str, list[Tensor]] = {}

    def note(step: str, value: Tensor) -> Tensor:
        peaks.setdefault(step, []).append(value.abs().max())
        return value

    def project(name: str, rows: Tensor, expert: int) -> Tensor:
        total = note(f"{name}: base GEMM", rows @ inputs[f"{name}_proj"][expert].double().T)
        if inputs[f"{name}_lora_a"] is not None:
            A, B = (inputs[f"{name}_lora_{factor}"][expert].double() for factor in "ab")
            low_rank, alpha = note(f"{name}: x A^T", rows @ A.T), alphas_of(inputs)[_PROJECTIONS.index(name)]
            total = total + note(f"{name}: LoRA output", alpha / len(A) * low_rank @ B.T)
        return note(f"{name}: sum", total)

    experts = expert_loads(inputs).nonzero().flatten().tolist()
    for expert in experts:
        tokens = inputs["input_data"][(inputs["expert_ids"] == expert).any(1)].double()
        hidden = note("activation", F.silu(project("gate", tokens, expert)) * project("up", tokens, expert))
        project("down", hidden, expert)
    rows = []
    for step, values in peaks.items():
        by_expert = torch.stack(values).cpu()
        worst = int(by_expert.nan_to_num(-1, -1).argmax())
        not_finite = fold(expert for expert, peak in zip(experts, by_expert, strict=True) if not peak.isfinite())
        rows.append([step, float(by_expert[worst]), experts[worst], not_finite])
    return Table("Stages in fp64", ["stage", "largest value", "in expert", "not finite in experts"], rows)
