"""Proof that tensor-parallel shards of the MoE-LoRA weights are, bit for bit, the right slices."""

import functools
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
Cutter = Callable[[Tensors, int, int], Tensors]  # (tensors, rank, world_size)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(x: Tensor) -> Tensor:
    """The same memory as integers, so that equal NaNs agree, and zeros of unlike sign do not."""
    return x.detach().view(_INTEGERS[x.element_size()])


def _true_offset(got: Tensor, full: Tensor, axis: int) -> int | None:
    """Where along `axis` one expert's shard was really cut from, if it is a slice at all."""
    rows, wanted = full.movedim(axis, 0), got.movedim(axis, 0)
    starts = (rows == wanted[0]).flatten(1).all(1).nonzero().flatten().tolist()
    return next((start for start in starts if torch.equal(rows[start : start + len(wanted)], wanted)), None)


def _compare(name: str, got: object, full: Tensor | None, rank: int, world_size: int) -> dict[str, Any] | None:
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
    which = f"experts {fold(experts)}" if len(experts) > 1 else f"expert {e}"
    reason = f"rank {rank}, {which}: first differs at {index} of the shard, offset {offset} in expert {e}"
    if split is not None and (source := _true_offset(got[e], _bits(full[e]), split - 1)) is not None:
        reason += f"; it holds the slice of I from offset {source}, expected offset {start}"
    where = {axis: [i, i] for axis, i in zip(axes, index, strict=True)}
    return {"kind": Kind.BROKEN_PROPERTY, "reason": reason, "groups": {"expert": experts}, "worst_tile": where}


def _check_unsharded(tensors: Tensors, world_size: int) -> None:
    for name, axes in WEIGHTS.items():
        whole = tensors.get(name)
        if "rank" in axes and name in tensors and whole is None:  # This projection has no adapter.
            continue
        if not isinstance(whole, Tensor) or whole.ndim != 3:
            raise BadInput(f"{name}: expected an unsharded tensor [{', '.join(axes)}] among `tensors`")
        if "intermediate" in axes:
            size = whole.shape[axes.index("intermediate")]
            if world_size < 1 or size % world_size:
                raise BadInput(f"world_size: expected a divisor of the intermediate size I={size}, got {world_size}")


def _shard_of(rank: int, shards: Sequence[Tensors] | Cutter, tensors: Tensors, world_size: int) -> Tensors:
    if not callable(shards):
        return dict(shards[rank])
    # The function gets copies: if it wrote to the originals, a wrong shard could agree with them.
    copies = {name: x.clone() if name in WEIGHTS and x is not None else x for name, x in tensors.items()}
    return dict(shards(copies, rank, world_size))


def check_shards(tensors: Tensors, shards: Sequence[Tensors] | Cutter, world_size: int | None = None) -> Report:
    """Check that tensor-parallel shards of MoE-LoRA's nine weights are, bit for bit, the right slices.

    Args:
        tensors: The unsharded weights, by their names in `moe_lora`.
        shards: Each rank's weights by name, or a function `(tensors, rank, world_size)` that returns those.
        world_size: The number of ranks. It is needed only with a function.

    Returns:
        A `Report` with a row for each rank and weight.

    Example:
        >>> compare.check_shards(compare.load_dump("moe.pt"), torch_impl.shard_moe_lora, world_size=2).ok
        True
    """
    if not callable(shards):
        if world_size not in (None, len(shards)):
            raise BadInput(f"shards: expected {world_size} of them, got {len(shards)}")
        world_size = len(shards)
    if world_size is None:
        raise BadInput("world_size: expected the number of ranks, since `shards` is a function")
    _check_unsharded(tensors, world_size)

    rows = []
    for rank in range(world_size):
        row = functools.partial(Row, "moe_lora", f"rank {rank} of {world_size}", "shards")
        try:
            shard = _shard_of(rank, shards, tensors, world_size)
        except Exception as error:
            rows.append(row("", "fail", f"no shard was made: {describe(error)}", kind=Kind.RAISED, **origin(error)))
            continue
        for name in WEIGHTS:
            fault = _compare(name, shard.get(name), tensors[name], rank, world_size)
            rows.append(row(name, "fail", **fault) if fault else row(name, "pass"))
    return Report(["moe_lora"], rows)
