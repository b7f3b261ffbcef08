"""Cutting a tensor into the ranks' pieces, and joining them again. Ranks fill the mesh row by row."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...declare import BaseOp, tree
from ...declare.drawn import Drawn, DrawnCall
from ...declare.sharding import PARTIAL, Place
from ...declare.slots import Axes, Role, Slot


class Placed(NamedTuple):
    mesh: tuple[int, ...]
    places: tuple[Place, ...]

    def _coordinates(self, rank: int) -> tuple[int, ...]:
        return next(itertools.islice(itertools.product(*map(range, self.mesh)), rank, None))

    def view(self, whole: Tensor, rank: int) -> Tensor:
        """Where a rank's piece lies. As in DTensor, the last pieces of an axis may be short or empty."""
        for place, count, index in zip(self.places, self.mesh, self._coordinates(rank), strict=True):
            if isinstance(place, int):
                size = -(-whole.shape[place] // count)
                whole = whole[(slice(None),) * place + (slice(index * size, (index + 1) * size),)]
        return whole

    def piece_shape(self, shape: Sequence[int], rank: int) -> tuple[int, ...]:
        return tuple(self.view(torch.empty(shape, device="meta"), rank).shape)

    def cut(self, whole: Tensor, rank: int) -> Tensor:
        """A copy of a rank's piece. Of a partial tensor, each element goes to one rank, so that the sum is exact."""
        return self.term(self.view(whole.detach(), rank).clone(), rank)

    def term(self, piece: Tensor, rank: int) -> Tensor:
        """A rank's term of a piece that is partial. Any other piece comes back as it is."""
        for place, count, index in zip(self.places, self.mesh, self._coordinates(rank), strict=True):
            if place == PARTIAL:
                turns = torch.arange(piece.numel(), device=piece.device).view(piece.shape) % count
                piece = torch.where(turns == index, piece, 0)
        return piece

    def join(self, pieces: Sequence[Tensor], add_copies: bool = False) -> Tensor:
        """Of several copies, the first counts. Sums are exact."""
        for place, count in zip(reversed(self.places), reversed(self.mesh), strict=True):
            rows = [list(pieces[start : start + count]) for start in range(0, len(pieces), count)]
            if isinstance(place, int):
                pieces = [torch.cat(row, place) for row in rows]
            elif place == PARTIAL or add_copies:
                pieces = [torch.stack(row).sum(0, dtype=_wide(row[0])) for row in rows]
            else:
                pieces = [row[0] for row in rows]
        return pieces[0]

    def copies(self) -> list[list[int]]:
        """The sets of two or more ranks that must hold the same piece."""
        found: dict[tuple[int, ...], list[int]] = {}
        for rank in range(math.prod(self.mesh)):
            own = tuple(i for i, place in zip(self._coordinates(rank), self.places, strict=True) if place is not None)
            found.setdefault(own, []).append(rank)
        return [ranks for ranks in found.values() if len(ranks) > 1]

    @property
    def of_gradient(self) -> "Placed":
        """Each term of a sum has the sum's whole gradient."""
        return self._replace(places=tuple(None if place == PARTIAL else place for place in self.places))

    def as_dtensor(self, piece: Tensor, mesh: Any, shape: Sequence[int]) -> Tensor:
        from torch.distributed.tensor import DTensor

        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(piece, mesh, self.placements(), shape=torch.Size(shape), stride=strides)

    def placements(self) -> list[Any]:
        from torch.distributed.tensor import Partial, Replicate, Shard

        return [Shard(x) if isinstance(x, int) else Partial() if x else Replicate() for x in self.places]


def _wide(x: Tensor) -> torch.dtype:
    return torch.float64 if x.is_floating_point() else torch.int64


def place_of(placement: Any) -> Any:
    """One of DTensor's placements as a `Place`. Any other thing comes back as it is."""
    kinds = {"Replicate": None, "Shard": getattr(placement, "dim", None)}
    kinds |= {"Partial": PARTIAL} if getattr(placement, "reduce_op", None) == "sum" else {}
    return kinds.get(type(placement).__name__, placement)


def placed_slot(drawn: DrawnCall, mesh: tuple[int, ...], slot: Slot) -> Placed:
    """Where a function's tensor lies. A gradient lies as its input does, unless it has a placement of its own."""
    assert drawn.case.sharding is not None
    name = tree.innermost(slot.label, drawn.case.sharding.placements)
    if slot.role is Role.GRADIENT and (name is None or name in tree.with_branches(drawn.call.inputs)):
        return placed_slot(drawn, mesh, drawn.call.inputs[slot.path]).of_gradient
    return placed(drawn, mesh, name or slot.label, len(slot.shape), slot.axes or ())


def placed(drawn: Drawn[BaseOp], mesh: tuple[int, ...], name: str, ndim: int | None, axes: Axes = ()) -> Placed:
    """Where the case's `Sharding` puts what it calls `name`: a tensor with `ndim` axes, if that count is known."""
    assert drawn.case.sharding is not None
    given = drawn.case.sharding.placements.get(name, (None,) * len(mesh))
    places = list(map(place_of, given if isinstance(given, tuple | list) else [given]))
    if len(places) != len(mesh):
        raise drawn.refuse(f"expected a placement of {name} for each dimension of the mesh {mesh}, got {given}")
    for i, place in enumerate(places):
        if place in axes:
            places[i] = axes.index(place)
        elif type(place) is int and ndim is not None and -ndim <= place < ndim:
            places[i] = place % ndim
        elif place not in (None, PARTIAL) and not (type(place) is int and ndim is None):
            named = f", or one of the axes {axes}" if axes else ""
            raise drawn.refuse(
                f"expected {name} to be placed by Replicate(), Partial(), a Shard of one of its {ndim} axes{named}, "
                f"got {place!r}"
            )
    return Placed(mesh, tuple(places))
