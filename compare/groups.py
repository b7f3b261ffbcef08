"""From the tiles that failed to the groups, such as experts, that explain them."""

from typing import Any

import torch
from torch import Tensor

from .budget import Verdict
from .metrics import Tiling
from .result import finite
from .trial import Trial


def explaining(member: Tensor, bad: Tensor) -> list[int]:
    """Few groups that together hold every bad row and no good one, or none if there are no such groups.

    `member` is bool [rows, groups] and `bad` bool [rows].
    """
    member = member & ~(member & ~bad[:, None]).any(0)
    if not bad.any() or (bad & ~member.any(1)).any():
        return []
    # First the groups that alone explain some row, then greedily, then drop any that the others make needless.
    chosen = set(member[member.sum(1) == 1].any(0).nonzero().flatten().tolist())
    while (left := bad & ~member[:, sorted(chosen)].any(1)).any():
        chosen.add(int(member[left].sum(0).argmax()))
    for group in sorted(chosen):
        if not (bad & ~member[:, sorted(chosen - {group})].any(1)).any():
            chosen.remove(group)
    return sorted(chosen)


def by_group(trial: Trial, verdict: Verdict, tiling: Tiling) -> dict[str, Any]:
    """The fields of a row that tell its divergence by group."""
    groups = trial.op.groups
    if groups is None or verdict.tiles is None or trial.case.window:
        return {}
    labels, axes, count = (
        trial.inputs[groups.labels].long(),
        trial.axes(groups.labels) or (),
        trial.axis_size(groups.axis),
    )
    labels = torch.where((labels >= 0) & (labels < count), labels, count)
    blamed: list[int] = []
    curves = None
    if tiling.axes[: len(axes)] == axes:  # Each row belongs to one group.
        used = tiling.per_index(verdict.tiles, len(axes))
        worst = used.new_zeros(count + 1).scatter_reduce(0, labels.flatten(), used.flatten(), "amax")[:count]
        blamed = (worst > 1).nonzero().flatten().tolist()
        curves = {f"budget used by {groups.name}": [finite(round(x, 3)) for x in worst.tolist()]}
    elif tiling.axes[:1] == axes[:1] and verdict.status == "fail":  # Each row mixes several.
        member = labels.new_zeros((len(labels), count + 1), dtype=torch.bool).scatter(1, labels.flatten(1), True)
        blamed = explaining(member[:, :count], tiling.per_index(verdict.tiles, 1) > 1)
        if (
            len(blamed)
            and bool((tiling.per_index(verdict.tiles, 1) > 1).all())
            and len(blamed) < int(member[:, :count].any(0).sum())
        ):
            blamed = []  # When every row is bad, any cover would do: none of them is evidence.
    return {"groups": {groups.name: blamed} if blamed and verdict.status == "fail" else None, "curves": curves}
