"""Collectives over all ranks of a mesh, on process groups that exist already.

No group is made here. Under NCCL with `device_id=`, making one needs every rank of the world, and the ranks outside
the mesh never call the optimizer. So a mesh that is not the whole world is crossed one dimension at a time.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Value = TypeVar("Value")


class _Hop(NamedTuple):
    """One dimension of the grid of members."""

    group: dist.ProcessGroup
    stride: int  # between the members that are neighbours along it
    peers: list[int]  # the member that each rank of the group is

    def place(self, member: int) -> int:
        return member // self.stride % len(self.peers)

    def moved(self, member: int, like: int) -> int:
        """Return the member that lies as `like` does along this dimension, and as `member` does along the others."""
        return member + (self.place(like) - self.place(member)) * self.stride


class Members:
    """The ranks of a mesh, numbered in the mesh's own order."""

    def __init__(self, mesh: "DeviceMesh") -> None:
        ranks = mesh.mesh.flatten().tolist()
        self.count, self.own = len(ranks), ranks.index(dist.get_rank())
        self.coordinates = list(itertools.product(*map(range, mesh.shape)))
        if mesh.ndim > 1 and self.count == dist.get_world_size():
            groups = [(dist.group.WORLD, 1)]
        else:
            groups = [(mesh.get_group(axis), math.prod(mesh.shape[axis + 1 :])) for axis in range(mesh.ndim)]
        member_of = {rank: member for member, rank in enumerate(ranks)}
        self._hops = [
            _Hop(group, stride, [member_of[rank] for rank in dist.get_process_group_ranks(group)])
            for group, stride in groups
            if group is not None
        ]

    def all_reduce(self, x: Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> None:
        for hop in self._hops:
            dist.all_reduce(x, op, hop.group)

    def all_gather_object(self, value: Value) -> list[Value]:
        """Return every member's value, in the same order on each."""
        known = {self.own: value}
        for hop in self._hops:
            theirs: list[dict[int, Value]] = [{} for _ in hop.peers]
            dist.all_gather_object(theirs, known, hop.group)
            known = {member: each for part in theirs for member, each in part.items()}
        return [known[member] for member in range(self.count)]

    def all_to_all(self, outgoing: Sequence[Sequence[Tensor]], size: Callable[[int, int], int]) -> list[Tensor]:
        """Send each member its flat tensors, joined, and return what each member sent to this one.

        `size(source, target)` is the number of elements in a message. Members also ask it of those that they pass on.
        """
        held = {(self.own, target): parts for target, parts in enumerate(outgoing)}
        for hop in self._hops:
            leaving = [sorted(key for key in held if hop.place(key[1]) == hop.place(peer)) for peer in hop.peers]
            staying = leaving[hop.peers.index(self.own)]
            arriving = [[(hop.moved(source, peer), target) for source, target in staying] for peer in hop.peers]
            sent, received = ([[size(*key) for key in keys] for keys in side] for side in (leaving, arriving))
            outbox = torch.cat([part for keys in leaving for key in keys for part in held[key]])
            inbox = outbox.new_empty(sum(map(sum, received)))
            dist.all_to_all_single(inbox, outbox, list(map(sum, received)), list(map(sum, sent)), hop.group)
            messages = inbox.split(list(itertools.chain(*received)))
            held = {key: [message] for key, message in zip(itertools.chain(*arriving), messages, strict=True)}
        return [held[source, self.own][0] for source in range(self.count)]
