"""From the tiles that failed to the groups, such as experts, that explain them."""

from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ...budget.tiles import Tiling
from ...budget.verdict import Verdict
from ...declare import Groups
from ...result import finite
from .trial import FunctionTrial

_EXHAUSTIVE = 16  # Up to this many candidates, every set of them is tried.


def explaining(member: Tensor, bad: Tensor) -> list[int]:
    """The fewest groups that together hold every bad row and no good one, or none if there are no such groups.

    `member` is bool [rows, groups] and `bad` bool [rows].
    """
    member = member & ~(member & ~bad[:, None]).any(0)
    if not bad.any() or (bad & ~member.any(1)).any():
        return []
    rows = {frozenset(row.nonzero().flatten().tolist()) for row in member[bad].unique(dim=0).cpu()}
    chosen = {group for row in rows if len(row) == 1 for group in row}  # Each alone explains some row.
    while left := [row for row in rows if not row & chosen]:
        candidates = sorted(frozenset().union(*left))
        if len(candidates) > _EXHAUSTIVE:
            chosen.add(max(candidates, key=lambda group: sum(group in row for row in left)))
            continue
        for size in range(1, len(candidates) + 1):
            covers = [
                chosen | set(more) for more in combinations(candidates, size) if all(row & set(more) for row in left)
            ]
            if covers:  # Of equally small sets, the one in the fewest runs: faults tend to hit neighbours.
                return sorted(min(covers, key=lambda cover: sum(group - 1 not in cover for group in cover)))
    return sorted(chosen)


def _labels(trial: FunctionTrial, groups: Groups) -> tuple[Tensor, int]:
    """Each label, with the number of groups standing for "none", and that number."""
    labels, count = trial.call.tensors[groups.labels].to(trial.judged_on).long(), trial.axis_size(groups.axis)
    return torch.where((labels >= 0) & (labels < count), labels, count), count


def _membership(labels: Tensor, count: int) -> Tensor:
    none = labels.new_zeros((len(labels), count + 1), dtype=torch.bool)
    return none.scatter(1, labels.reshape(len(labels), -1), True)[:, :count]


def suspects(trial: FunctionTrial, bad: Tensor) -> list[int]:
    """The groups that have rows, and only bad ones."""
    assert trial.op.groups is not None
    member = _membership(*_labels(trial, trial.op.groups))
    return (member.any(0) & ~member[~bad].any(0)).nonzero().flatten().tolist()


def by_group(trial: FunctionTrial, verdict: Verdict, tiling: Tiling) -> dict[str, Any]:
    """The fields of a row that tell its divergence by group."""
    groups = trial.op.groups
    if groups is None or verdict.tiles is None or trial.case.window:
        return {}
    (labels, count), axes = _labels(trial, groups), trial.axes(groups.labels) or ()
    blamed: list[int] = []
    curves = None
    if tiling.axes[:1] == (groups.axis,):  # A stack with one entry for each group, such as a weight's gradient
        labels, axes = torch.arange(count, device=labels.device), tiling.axes[:1]
    if tiling.axes[: len(axes)] == axes:  # Each row belongs to one group.
        used = tiling.per_index(verdict.tiles, len(axes))
        worst = used.new_zeros(count + 1).scatter_reduce(0, labels.flatten(), used.flatten(), "amax")[:count]
        blamed = (worst > 1).nonzero().flatten().tolist()
        curves = {f"budget used by {groups.name}": [finite(round(x, 3)) for x in worst.tolist()]}
    elif tiling.axes[:1] == axes[:1] and verdict.status == "fail":  # Each row mixes several.
        member, bad = _membership(labels, count), tiling.per_index(verdict.tiles, 1) > 1
        if not bad[member.any(1)].all():  # When every row is bad, any cover would do, so none is evidence.
            blamed = explaining(member, bad)
    return {"groups": {groups.name: blamed} if blamed and verdict.status == "fail" else None, "curves": curves}
