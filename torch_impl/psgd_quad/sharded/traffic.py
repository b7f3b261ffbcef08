"""Bringing the shards of many tensors to their owners, and back, with one all-to-all each way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...meshes import coordinates, group_of, region


class Parcel(NamedTuple):
    part: Tensor  # this rank's shard
    placements: Sequence[Any]
    owner: int  # a rank of the mesh's group
    whole: Tensor | None  # on the owner only


class Post:
    """The traffic on one mesh. Every rank lists the same parcels in the same order, and all have one dtype."""

    def __init__(self, mesh: Any) -> None:
        self.group, self._shape, self._at = group_of(mesh), mesh.shape, coordinates(mesh)
        self.rank, self.ranks = dist.get_rank(self.group), len(self._at)

    def _piece(self, x: Parcel, rank: int) -> Tensor:
        assert x.whole is not None
        return x.whole[region(x.whole.shape, x.placements, self._shape, self._at[rank])]

    def _supplies(self, rank: int, x: Parcel) -> bool:
        """Of the ranks that hold one shard, the owner takes it from the one that is in line with itself."""
        pairs = zip(x.placements, self._at[rank], self._at[x.owner], strict=True)
        return all(ours == theirs for placement, ours, theirs in pairs if placement.is_replicate())

    def _sides(self, parcels: Sequence[Parcel], once: bool) -> tuple[list[list[Tensor]], list[list[Tensor]]]:
        """This rank's shards by their owner, and the pieces of what it owns by their holder."""
        parts: list[list[Tensor]] = [[] for _ in range(self.ranks)]
        pieces: list[list[Tensor]] = [[] for _ in range(self.ranks)]
        for x in parcels:
            if not once or self._supplies(self.rank, x):
                parts[x.owner].append(x.part)
            for rank in range(self.ranks if x.owner == self.rank else 0):
                if not once or self._supplies(rank, x):
                    pieces[rank].append(self._piece(x, rank))
        return parts, pieces

    def _swap(self, sources: list[list[Tensor]], targets: list[list[Tensor]], like: Tensor) -> None:
        sent, received = ([sum(x.numel() for x in each) for each in side] for side in (sources, targets))
        inbox, flat = like.new_empty(sum(received)), [x for each in targets for x in each]
        outbox = torch.cat([like.new_empty(0), *(x.reshape(-1) for each in sources for x in each)])
        dist.all_to_all_single(inbox, outbox, received, sent, self.group)
        for target, values in zip(flat, inbox.split([x.numel() for x in flat]) if flat else (), strict=True):
            target.copy_(values.view(target.shape))

    def gather(self, parcels: Sequence[Parcel]) -> None:
        """Fill each `whole`."""
        self._swap(*self._sides(parcels, once=True), parcels[0].part)

    def scatter(self, parcels: Sequence[Parcel]) -> None:
        """Fill each `part`."""
        parts, pieces = self._sides(parcels, once=False)
        self._swap(pieces, parts, parcels[0].part)
