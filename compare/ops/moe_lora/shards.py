"""Proof that tensor-parallel shards of the MoE-LoRA weights are, bit for bit, the right slices."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import BadInput, describe, origin
from ...result import Report, fold
from ...row import Kind, Row

PROJECTIONS = ("gate", "up", "down")
BASE = ("gate_proj", "up_proj", "down_proj")
WEIGHTS = {
    "gate_proj": ("expert", "intermediate", "hidden"),
    "up_proj": ("expert", "intermediate", "hidden"),
    "down_proj": ("expert", "hidden", "intermediate"),
    "gate_lora_a": ("expert", "rank", "hidden"),
    "gate_lora_b": ("expert", "intermediate", "rank"),
    "up_lora_a": ("expert", "rank", "hidden"),
    "up_lora_b": ("expert", "intermediate", "rank"),
    "down_lora_a": ("expert", "rank", "intermediate"),
    "down_lora_b": ("expert", "hidden", "rank"),
}
Tensors = Mapping[str, Any]
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(x: Tensor) -> Tensor:
    """Equal NaNs then agree, and zeros of unlike sign do not."""
    return x.detach().view(_INTEGERS[x.element_size()])


def _true_offset(got: Tensor, full: Tensor, axis: int) -> int | None:
    """Where along `axis` one expert's shard was really cut from, if it is a slice at all."""
    rows, wanted = full.movedim(axis, 0), got.movedim(axis, 0)
    starts = (rows == wanted[0]).flatten(1).all(1).nonzero().flatten().tolist()
    return next((start for start in starts if torch.equal(rows[start : start + len(wanted)], wanted)), None)


def _compare(name: str, got: Any, full: Tensor | None, rank: int, world_size: int) -> dict[str, Any] | None:
    """The fields of a failed row, or None if the shard is right."""
    if full is None:
        reason = f"expected None, since this projection has no adapter, got {type(got).__name__}"
        return None if got is None else {"kind": Kind.MALFORMED, "reason": reason}
    axes, wanted, start = WEIGHTS[name], full, 0
    split = axes.index("intermediate") if "intermediate" in axes else None
    if split is not None:
        width = full.shape[split] // world_size
        start = rank * width
        wanted = full.narrow(split, start, width)
    if not isinstance(got, Tensor):
        return {
            "kind": Kind.MALFORMED,
            "reason": f"expected a tensor, got {'nothing' if got is None else type(got).__name__}",
        }
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return {
            "kind": Kind.MALFORMED,
            "reason": f"expected {wanted.dtype} {list(wanted.shape)}, got {got.dtype} {list(got.shape)}",
        }
    got, wanted = _bits(got.to(full.device)), _bits(wanted)
    experts = [e for e in range(len(got)) if not torch.equal(got[e], wanted[e])]
    if not experts:
        return None
    e = experts[0]
    offset = int((got[e] != wanted[e]).flatten().byte().argmax())
    index = [e, *divmod(offset, got.shape[2])]
    reason = (
        f"rank {rank}, expert{'s' * (len(experts) > 1)} {fold(experts)}: first differs at {index} of the shard, "
        f"offset {offset} in expert {e}"
    )
    if split is not None and (source := _true_offset(got[e], _bits(full[e]), split - 1)) is not None:
        reason += f"; it holds the slice of I from offset {source}, expected offset {start}"
    where = {axis: [i, i] for axis, i in zip(axes, index, strict=True)}
    return {"kind": Kind.BROKEN_PROPERTY, "reason": reason, "groups": {"expert": experts}, "worst_tile": where}


def check_shards(
    tensors: Tensors, shards: Sequence[Tensors] | Callable[[Tensors, int, int], Tensors], world_size: int | None = None
) -> Report:
    """Check each rank's nine weights against `tensors`, the unsharded ones, by their names in `moe_lora`.

    `shards` is one mapping per rank, or a function `(tensors, rank, world_size)` that returns a rank's mapping.
    The report has a row for each rank and weight.
    """
    if callable(shards) and world_size is None:
        raise BadInput("world_size: expected the number of ranks, since `shards` is a function")
    if not callable(shards) and world_size not in (None, len(shards)):
        raise BadInput(f"shards: expected {world_size} of them, got {len(shards)}")
    ranks = len(shards) if not callable(shards) else world_size or 0
    for name, axes in WEIGHTS.items():
        full = tensors.get(name)
        if "rank" in axes and name in tensors and full is None:
            continue
        if not isinstance(full, Tensor) or full.ndim != 3:
            raise BadInput(f"{name}: expected an unsharded tensor [{', '.join(axes)}] among `tensors`")
        if "intermediate" in axes and (ranks < 1 or (I := full.shape[axes.index("intermediate")]) % ranks):
            size = f"I={I}" if ranks >= 1 else "I"
            raise BadInput(f"world_size: expected a divisor of the intermediate size {size}, got {ranks}")

    rows = []
    for rank in range(ranks):
        case = f"rank {rank} of {ranks}"
        try:
            # The function gets copies: if it wrote to the originals, a wrong shard could agree with them.
            copies = (
                {n: x.clone() if n in WEIGHTS and x is not None else x for n, x in tensors.items()}
                if callable(shards)
                else {}
            )
            shard = dict(shards(copies, rank, ranks) if callable(shards) else shards[rank])
        except Exception as error:
            rows.append(
                Row(
                    "moe_lora",
                    case,
                    "shards",
                    "",
                    "fail",
                    f"no shard was made: {describe(error)}",
                    kind=Kind.RAISED,
                    **origin(error),
                )
            )
            continue
        for name in WEIGHTS:
            wrong = _compare(name, shard.get(name), tensors[name], rank, ranks)
            rows.append(Row("moe_lora", case, "shards", name, "fail" if wrong else "pass", **wrong or {}))
    return Report(["moe_lora"], rows)
