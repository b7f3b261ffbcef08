"""The ids of a top-k, an argmax or a sort, held to the true scores that they stand for."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Choice(NamedTuple):
    """What the scores say of a kernel's ids. Both masks have the shape of the result."""

    impossible: Tensor  # The id is out of range, or its row has it twice.
    near_the_best: Tensor  # Its true score is within rounding of the one that belongs in its place.


class RankedScores:
    """The true scores behind one result of ids.

    Inside, they are rows [ranking, candidate], of which the least ranks first. A result may have only some of those
    rows, and only some places of each, such as the first k.

    Args:
        scores: What the reference ranks.
        axis: The axis along which it ranks them.
        largest_first: Whether the largest score comes first.
        ids: Each score's id, if that is not its position along the axis.
        places: For each element of the result, its flat index among all the ids that the primitive gives.
        place_count: How many ids the primitive gives for each ranking.
    """

    def __init__(
        self, scores: Tensor, axis: int, largest_first: bool, ids: Tensor | None, places: Tensor, place_count: int
    ) -> None:
        self._axis, self._shape = axis, scores.movedim(axis, -1).shape
        keys = self._as_rows(scores).nan_to_num(math.inf, math.inf, -math.inf)
        self._keys = -keys if largest_first else keys
        self._true_order = self._keys.argsort(dim=-1, stable=True)
        positions = torch.arange(self._shape[-1], device=scores.device).expand_as(keys)
        self._ids = positions if ids is None else self._as_rows(ids).long()

        inner = math.prod(scores.shape[axis + 1 :])  # The primitive's ids are [outer, place, inner].
        row, place = places // (place_count * inner) * inner + places % inner, places // inner % place_count
        self._rows, row = row.unique(return_inverse=True)
        self._places, place = place.unique(return_inverse=True)
        self._cells = row, place  # where each element of the result lies in [those rows, those places]

    def _as_rows(self, x: Tensor) -> Tensor:
        return x.movedim(self._axis, -1).reshape(-1, self._shape[-1])

    @property
    def has_distinct_ids(self) -> bool:
        """A sort may also carry along integers that are no ids."""
        return bool((self._ids.sort(dim=-1).values.diff(dim=-1) != 0).all())

    def _positions(self, got: Tensor) -> tuple[Tensor, Tensor]:
        """The position of each of the kernel's ids among the scores, and whether it has none of its own."""
        picked = self._true_order.new_empty(len(self._rows), len(self._places))
        picked[self._cells] = got.to(picked)
        ascending, of_id = self._ids[self._rows].sort(dim=-1)
        found = torch.searchsorted(ascending, picked).clamp(max=self._shape[-1] - 1)
        positions, exists = of_id.gather(-1, found), ascending.gather(-1, found) == picked
        times = torch.zeros_like(of_id).scatter_add_(-1, positions, exists.long())
        return positions, ~exists | (times.gather(-1, positions) > 1)

    def judge(self, got: Tensor, reach: Tensor, unordered: bool) -> Choice:
        """`reach` is how far rounding can move each score. With `unordered`, any of the ids may stand in any place."""
        positions, impossible = self._positions(got)
        keys, reach = self._keys[self._rows], self._as_rows(reach)[self._rows]
        best = self._true_order[self._rows][:, self._places]
        if unordered:  # Each id is held to the place that it has by its true score among the kernel's ids.
            best = best.gather(-1, keys.gather(-1, positions).argsort(dim=-1, stable=True).argsort(dim=-1))
        own, wanted = keys.gather(-1, positions), keys.gather(-1, best)
        is_near = (own == wanted) | ((own - wanted).abs() <= reach.gather(-1, positions) + reach.gather(-1, best))
        return Choice(impossible[self._cells], is_near[self._cells])

    def order(self, got: Tensor) -> Tensor:
        """The positions of all the scores, in an order that has the kernel's ids in their places.

        A ranking in which an id is impossible keeps its true order.
        """
        positions, impossible = self._positions(got)
        true_order = self._true_order[self._rows]
        is_taken = torch.zeros_like(true_order).scatter_(-1, positions, 1).gather(-1, true_order)
        others = true_order.gather(-1, is_taken.argsort(dim=-1, stable=True))[:, : self._shape[-1] - len(self._places)]
        is_other = torch.ones(self._shape[-1], dtype=torch.bool, device=positions.device)
        is_other[self._places] = False
        rows = torch.empty_like(true_order)
        rows[:, self._places], rows[:, is_other] = positions, others
        order = self._true_order.clone()
        order[self._rows] = torch.where(impossible.any(-1, keepdim=True), true_order, rows)
        return order.reshape(self._shape).movedim(-1, self._axis)
