"""`moe_lora` on DTensors. Their placements say, for each dimension of the mesh, how the work is split."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..launch import ceil_div
from ..meshes import as_dtensor, chunk, is_dtensor, local
from .collectives import Dispatch, shared, summed
from .operands import Operands
from .validate import WEIGHT_AXES, check_weights, validate


class _Split(NamedTuple):
    """One dimension of the mesh."""

    group: Any
    ranks: int
    own_tokens: bool  # Otherwise its ranks all have the same.
    axis: str | None  # that it cuts: "E" for expert parallelism, "I" for tensor parallelism
    size: int  # of that axis
    part: slice  # of that axis, on this rank


def _cut(name: str, x: Any, dim: int) -> str | None:
    """Return the axis of x that this dimension of the mesh cuts. A plain weight counts as replicated."""
    if not is_dtensor(x) or (placement := x.placements[dim]).is_replicate():
        return None
    if not placement.is_shard() or getattr(placement, "split_factor", 1) > 1:
        raise ValueError(f"{name}: expected Shard or Replicate placements, got {x.placements}")
    return WEIGHT_AXES.get(name, ("T", "its second axis"))[placement.dim]


def _splits(given: Operands) -> list[_Split]:
    x: Any = given.input_data
    if not is_dtensor(x):
        raise TypeError(
            "input_data: expected a DTensor, since another argument is one. Say what it is with DTensor.from_local: "
            "Shard(0) if each rank has tokens of its own, Replicate() if all have the same."
        )
    mesh, tensors, n = x.device_mesh, given._asdict(), dict[str, int]()
    check_weights(tensors, n, None)
    for name, each in tensors.items():
        if is_dtensor(each) and each.device_mesh != mesh:
            raise ValueError(f"{name}: expected the mesh of input_data, {mesh}, got {each.device_mesh}")
        if is_dtensor(each) and name not in WEIGHT_AXES and each.placements != x.placements:
            raise ValueError(f"{name}: expected the placements of input_data, {x.placements}, got {each.placements}")
    splits: list[_Split] = []
    for dim, ranks in enumerate(mesh.shape):
        if (tokens := _cut("input_data", x, dim)) not in (None, "T"):
            raise ValueError(f"input_data: expected Shard(0) or Replicate(), got {x.placements}")
        cuts = {name: axis for name in WEIGHT_AXES if (axis := _cut(name, tensors[name], dim))}
        axis = next(iter(cuts.values()), None)
        for name, other in cuts.items():
            if other not in ("E", "I") or other != axis or any(split.axis == axis for split in splits):
                raise ValueError(
                    f"{name}: expected one dimension of the mesh to cut E and one to cut I, at most, and all weights "
                    f"alike. Dimension {dim} cuts {', '.join(f'{each} of {whose}' for whose, each in cuts.items())}."
                )
        size = n[axis] if axis else 0
        part = chunk(slice(0, size), mesh.get_local_rank(dim), ranks)
        splits.append(_Split(mesh.get_group(dim), ranks, bool(tokens), axis, size, part))
    return splits


def _own_weight(name: str, x: Any, splits: Sequence[_Split]) -> Tensor | None:
    if x is None:
        return None
    own, axes = local(x), WEIGHT_AXES[name]
    for dim, split in enumerate(splits):
        if not _cut(name, x, dim) and (split.axis or split.own_tokens):
            own = shared(own, split.group)
            if split.axis in axes:
                own = own[(slice(None),) * axes.index(split.axis) + (split.part,)]
    if not own.numel():  # It goes through the kernels all the same, so that its backward meets the others'.
        pads = [(0, int(size == 0 and axis in "EI")) for axis, size in zip(axes, own.shape, strict=True)]
        own = torch.nn.functional.pad(own, [amount for pair in reversed(pads) for amount in pair])
    return own


def _wanted(ids: Tensor, split: _Split) -> Tensor:
    """Return which ranks have work for each token, as bool [ranks, T]."""
    if split.axis == "I":
        return ids.new_ones((split.ranks, len(ids)), dtype=torch.bool)
    owners = torch.where((ids >= 0) & (ids < split.size), ids.long() // ceil_div(split.size, split.ranks), split.ranks)
    return ids.new_zeros((split.ranks + 1, len(ids)), dtype=torch.bool).scatter_(0, owners.T, True)[:-1]


def _through(
    splits: Sequence[_Split], x: Tensor, ids: Tensor, weights: Tensor, kernel: Callable[..., Tensor]
) -> Tensor:
    if not splits:
        return kernel(x, ids, weights)
    split, *inner = splits
    if split.own_tokens:
        dispatch = Dispatch(_wanted(ids, split), split.group)
        x, ids, weights = map(dispatch.send, (x, ids, weights))
    else:
        x, weights = shared(x, split.group), shared(weights, split.group)
    if split.part.start == split.part.stop:
        ids = torch.full_like(ids, -1)
    elif split.axis == "E":  # The others' experts fall outside 0..E-1, and so give zero.
        ids = ids - split.part.start
    y = _through(inner, x, ids, weights, kernel)
    return dispatch.collect(y) if split.own_tokens else summed(y, split.group)


def across_ranks(given: Operands, lora_alpha: float | Sequence[float], on_one_rank: Callable[..., Tensor]) -> Tensor:
    """Return y, placed as `input_data` is."""
    like: Any = given.input_data
    splits = _splits(given)
    weights = (_own_weight(name, getattr(given, name), splits) for name in Operands._fields[3:])
    x, alphas = validate(Operands(*map(local, given[:3]), *weights), lora_alpha)

    def kernel(*tokens: Tensor) -> Tensor:
        return on_one_rank(*tokens, *x[3:], lora_alpha=alphas)

    y = _through([split for split in splits if split.axis], *x[:3], kernel)
    return as_dtensor(y, like.device_mesh, like.placements, like.shape)
