"""Pairing someone's state tensors with the reference's, by their values. Their names mean nothing here."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Two tensors are alike if, beside a constant factor, they differ by less than this once the reference's is not zero.
_ALIKE = 0.05


class Match(NamedTuple):
    """A tensor of the optimizer's state that seems to be one of the reference's."""

    theirs: str
    ours: str
    values: Tensor  # [steps, *the reference's shape]
    factor: float  # theirs over ours, at the start
    distance: float  # relative, over all steps and beside that factor


def _candidates(snapshots: Sequence[Mapping[str, Tensor]], ours: str, truth: Tensor) -> Iterator[Match]:
    """The optimizer's tensors that start like one of the reference's. A single number is like any other."""
    first = next((step for step, x in enumerate(truth) if x.any()), None)
    size = truth[0].numel()
    if first is None or size <= 1:
        return
    for theirs in snapshots[first]:
        if all(theirs in each and each[theirs].numel() == size for each in snapshots):
            values = torch.stack([each[theirs].to(truth).reshape(truth.shape[1:]) for each in snapshots])
            factor = float((values[first] * truth[first]).sum() / truth[first].square().sum())
            if (values[first] - factor * truth[first]).norm() < _ALIKE * values[first].norm():
                distance = float((values / factor - truth).nan_to_num().norm() / truth.norm())
                yield Match(theirs, ours, values, factor, distance)


def matches(snapshots: Sequence[Mapping[str, Tensor]], truths: Mapping[str, Tensor]) -> list[Match]:
    """Pair each tensor at most once, from a snapshot of each step and the true values [steps, *shape].

    Several may start alike, such as a moment and its running maximum. Those that stay closest are then paired.
    """
    candidates = [match for ours, truth in truths.items() for match in _candidates(snapshots, ours, truth)]
    paired: list[Match] = []
    for match in sorted(candidates, key=lambda match: (match.distance, abs(match.factor - 1))):
        if all(match.theirs != other.theirs and match.ours != other.ours for other in paired):
            paired.append(match)
    return paired
