"""Who holds what of a DTensor. Nothing here imports DTensor, which is slow, until a caller has one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .launch import ceil_div

Region = tuple[slice, ...]


def is_dtensor(x: Any) -> bool:
    return isinstance(x, Tensor) and hasattr(type(x), "device_mesh")


def is_here(x: Any) -> bool:
    """Whether this rank has a share in x, if only an empty one."""
    return not is_dtensor(x) or x.device_mesh.get_coordinate() is not None


def local(x: Any) -> Any:
    return x.to_local() if is_dtensor(x) else x


def as_dtensor(part: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Tensor:
    """This rank's `part` of a dense tensor of `shape`. Nothing is sent."""
    from torch.distributed.tensor import DTensor

    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=strides)


def by_mesh(tensors: Sequence[Any]) -> dict[Any, list[int]]:
    """The positions of the DTensors on each mesh that this rank is in, from the smallest mesh to the largest."""
    found: dict[Any, list[int]] = {}
    for position, x in enumerate(tensors):
        if is_dtensor(x) and is_here(x):
            found.setdefault(x.device_mesh, []).append(position)
    return dict(sorted(found.items(), key=lambda item: item[0].size()))


def chunk(whole: slice, index: int, count: int) -> slice:
    """One part as `torch.chunk` cuts it. The last ones may be short or empty."""
    size = ceil_div(whole.stop - whole.start, count)
    return slice(min(whole.start + index * size, whole.stop), min(whole.start + (index + 1) * size, whole.stop))


def region(shape: Sequence[int], placements: Sequence[Any], mesh_shape: Sequence[int], at: Sequence[int]) -> Region:
    """What the rank at these coordinates holds.

    FSDP2 marks its placement with a `split_factor` where tensor parallelism has cut the same axis before it.
    """
    parts = [slice(0, n) for n in shape]
    cuts = [i for i, placement in enumerate(placements) if hasattr(placement, "dim")]
    late = [i for i in cuts if getattr(placements[i], "split_factor", 1) > 1]
    for i in (*(i for i in cuts if i not in late), *reversed(late)):
        axis = placements[i].dim
        after = math.prod(mesh_shape[j] for j in cuts if j > i and placements[j].dim == axis)
        if i in late and placements[i].split_factor != after:
            raise TypeError(f"expected placements that give each rank one block, got {tuple(placements)}")
        parts[axis] = chunk(parts[axis], at[i], mesh_shape[i])
    return tuple(parts)


def sizes_of(part: Region) -> tuple[int, ...]:
    return tuple(each.stop - each.start for each in part)


def own_region(x: Any) -> Region:
    """Return the region of a DTensor that this rank holds. It raises if that is not what the placements say."""
    mesh = x.device_mesh
    part = region(x.shape, x.placements, mesh.shape, mesh.get_coordinate())
    if sizes_of(part) != (held := x.to_local().shape):
        raise ValueError(
            f"expected a shard {list(sizes_of(part))} for {x.placements} of {list(x.shape)}, got {list(held)}"
        )
    return part
