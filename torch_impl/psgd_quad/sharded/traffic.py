"""Bringing the shards of many tensors to their owners, and back, with one all-to-all each way for each dtype."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ...meshes import Region, region, sizes_of
from ..collectives import Members

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement


class Parcel(NamedTuple):
    """A tensor that is cut among the members of a mesh, and that one of them needs whole."""

    part: Tensor  # this member's shard
    shape: torch.Size  # of the whole
    placements: tuple["Placement", ...]
    owner: int
    whole: Tensor | None  # on the owner only


@functools.lru_cache(maxsize=2**14)
def _shard(
    shape: torch.Size, placements: tuple["Placement", ...], mesh_shape: tuple[int, ...], at: tuple[int, ...]
) -> tuple[Region, int]:
    """Return the region that lies at these coordinates, and its number of elements."""
    part = region(shape, placements, mesh_shape, at)
    return part, math.prod(sizes_of(part))


def _by_dtype(parcels: Sequence[Parcel]) -> list[list[Parcel]]:
    dtypes = dict.fromkeys(x.part.dtype for x in parcels)
    return [[x for x in parcels if x.part.dtype == dtype] for dtype in dtypes]


class Post:
    """The traffic on one mesh. Every member lists the same parcels in the same order."""

    def __init__(self, mesh: "DeviceMesh") -> None:
        self.members, self._shape = Members(mesh), tuple(mesh.shape)

    def _shard_of(self, holder: int, x: Parcel) -> tuple[Region, int]:
        return _shard(x.shape, x.placements, self._shape, self.members.coordinates[holder])

    def _supplies(self, holder: int, x: Parcel) -> bool:
        """Of the members that hold one shard, the owner takes it from the one that is in line with itself."""
        at = self.members.coordinates
        places = zip(x.placements, at[holder], at[x.owner], strict=True)
        return all(ours == theirs for placement, ours, theirs in places if placement.is_replicate())

    def _exchange(self, parcels: Sequence[Parcel], to_owners: bool) -> None:
        own, everyone = self.members.own, range(self.members.count)
        owned: list[list[Parcel]] = [[] for _ in everyone]
        for x in parcels:
            owned[x.owner].append(x)

        @functools.cache
        def between(holder: int, owner: int) -> list[Parcel]:
            return [x for x in owned[owner] if not to_owners or self._supplies(holder, x)]

        def size(holder: int, owner: int) -> int:
            return sum(self._shard_of(holder, x)[1] for x in between(holder, owner))

        def piece(holder: int, x: Parcel) -> Tensor:
            assert x.whole is not None
            return x.whole[self._shard_of(holder, x)[0]]

        parts = [[x.part for x in between(own, owner)] for owner in everyone]
        pieces = [[piece(holder, x) for x in between(holder, own)] for holder in everyone]
        if to_owners:
            self._swap(parts, pieces, size, parcels[0].part)
        else:
            self._swap(pieces, parts, lambda owner, holder: size(holder, owner), parcels[0].part)

    def _swap(
        self, sources: list[list[Tensor]], targets: list[list[Tensor]], size: Callable[[int, int], int], like: Tensor
    ) -> None:
        nothing = [like.new_empty(0)]
        messages = self.members.all_to_all([[x.reshape(-1) for x in each] or nothing for each in sources], size)
        filled, values = [], []
        for message, each in zip(messages, targets, strict=True):
            if message.numel():
                filled += each
                values += [
                    x.view(to.shape) for x, to in zip(message.split([x.numel() for x in each]), each, strict=True)
                ]
        if filled:
            torch._foreach_copy_(filled, values)

    def gather(self, parcels: Sequence[Parcel]) -> None:
        """Fill each `whole`."""
        for alike in _by_dtype(parcels):
            self._exchange(alike, to_owners=True)

    def scatter(self, parcels: Sequence[Parcel]) -> None:
        """Fill each `part`."""
        for alike in _by_dtype(parcels):
            self._exchange(alike, to_owners=False)
