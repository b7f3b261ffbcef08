"""Someone's state tensors, paired with the reference's by their values. Their names mean nothing here."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path

_ALIKE = 0.05  # the most that two tensors may differ, beside a factor, when the reference's is first not zero


class Match(NamedTuple):
    theirs: str
    ours: str
    values: Tensor  # [steps, *the reference's shape]
    factor: float  # theirs over ours, at the start


def snapshot(optimizer: Any, p: Tensor) -> dict[str, Tensor]:
    state = getattr(optimizer, "state", None)
    leaves = tree_leaves_with_path(dict(state.get(p, {})) if isinstance(state, Mapping) else {})
    return {
        ".".join(keystr((key,)).strip("[]'.") for key in path): x.detach().to("cpu", torch.float64, copy=True)
        for path, x in leaves
        if isinstance(x, Tensor) and x.is_floating_point() and x.layout == torch.strided
    }


def matches(snapshots: Sequence[Mapping[str, Tensor]], truths: Mapping[str, Tensor]) -> list[Match]:
    """Of several that start alike, such as a moment and its running maximum, those that stay closest are paired."""
    found = []
    for ours, truth in truths.items():
        first = next((t for t, x in enumerate(truth) if x.any()), None)
        for theirs in snapshots[first] if first is not None and truth[0].numel() > 1 else ():
            if all(theirs in each and each[theirs].numel() == truth[0].numel() for each in snapshots):
                values = torch.stack([each[theirs].reshape(truth.shape[1:]) for each in snapshots])
                factor = float((values[first] * truth[first]).sum() / truth[first].square().sum())
                if (values[first] - factor * truth[first]).norm() < _ALIKE * values[first].norm():
                    distance = float((values / factor - truth).nan_to_num().norm() / truth.norm())
                    found.append((distance, abs(factor - 1), Match(theirs, ours, values, factor)))
    paired: list[Match] = []
    for *_, match in sorted(found, key=lambda x: x[:2]):
        if all(match.theirs != other.theirs and match.ours != other.ours for other in paired):
            paired.append(match)
    return paired
