"""The outputs and gradients that a dump recorded, against their budgets."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...checks.function.groups import by_group, suspects
from ...declare.slots import Slot, gradient_label
from ...dumps.finiteness import is_finite
from ...dumps.op_dump import OpDump
from ...errors import BadInput
from ...report.text import headline, number
from ...result import fold
from ...row import Kind, Row
from .places import places
from .trial import ReplayTrial
from .unnamed import unnamed_results


class Judged(NamedTuple):
    """The verdict on one recorded tensor."""

    row: Row
    fault: str | None  # what is wrong with it


def check_shapes(dump: OpDump, trial: ReplayTrial) -> None:
    """Raise `BadInput` for a named cotangent or result that cannot be what its name says."""
    slots = _slots_with_budgets(dump, trial)
    for path, x in dump.cotangents.items():
        shape = slots[path].shape if path in slots else None
        if x.shape != shape:
            raise BadInput(f"{gradient_label(path)}: expected the shape of {path}, {shape}, got {tuple(x.shape)}")
    for label, got in dump.recorded.items():
        if (slot := slots.get(label)) is None:
            continue
        if list(got.squeeze().shape) != [n for n in slot.shape if n != 1] or got.is_floating_point() == slot.exact:
            expected = f"{'integers' if slot.exact else 'floats'} of shape {list(slot.shape)}"
            raise BadInput(f"{_shown_name(trial, label)}: expected {expected}, got {got.dtype} {list(got.shape)}")


def recorded_results(dump: OpDump, trial: ReplayTrial) -> dict[str, dict[str, Tensor]]:
    """Give each recorded tensor that has a budget, as every result that it may be.

    A tensor that was recognised is listed under its result's label, and any other under its path in the dump.
    """
    slots = _slots_with_budgets(dump, trial)
    named = {label: {label: x.reshape(slots[label].shape)} for label, x in dump.recorded.items() if label in slots}
    return named | unnamed_results(dump, slots)


def judge_recorded(dump: OpDump, trial: ReplayTrial) -> dict[str, Judged]:
    """Judge each recorded tensor. The keys are as in `recorded_results`."""
    results = recorded_results(dump, trial)
    judged = {}
    for label, x in dump.recorded.items():
        if label in results:
            judged[label] = _judge(trial, label, results.pop(label)[label])
        else:
            judged[label] = _judge_finiteness(dump, trial, label, x)
    return judged | {path: _judge_unnamed(trial, path, candidates) for path, candidates in results.items()}


def describe_faults(judged: list[Judged]) -> str | None:
    """Say what is wrong with the first that is wrong, and name the others."""
    wrong = [each for each in judged if each.fault]
    if not wrong:
        return None
    text = f"the dump's own {wrong[0].row.tensor} does not match: {wrong[0].fault}"
    if len(wrong) > 1:
        text += f". Also wrong: {', '.join(each.row.tensor for each in wrong[1:])}"
    return text


def _shown_name(trial: ReplayTrial, label: str) -> str:
    return "output" if label == trial.op.outputs[0] else label


def _slots_with_budgets(dump: OpDump, trial: ReplayTrial) -> dict[str, Slot]:
    return {label: slot for label, slot in trial.oracle.slots.items() if label not in dump.summed}


def _judge(trial: ReplayTrial, label: str, got: Tensor) -> Judged:
    got = got.to(trial.device)
    budget, verdict = trial.oracle.budgets[label], trial.oracle.judge(label, got)
    fields = verdict.figures | by_group(trial, verdict, budget.tiling)
    row = trial.row("recorded", _shown_name(trial, label), verdict.status, **fields)
    if verdict.status != "fail":
        return Judged(row, None)
    if verdict.tiles is None:
        return Judged(row, row.reason)
    bad = budget.tiling.per_index(verdict.tiles, got.ndim) > 1 if got.ndim else verdict.tiles > 1
    if not bad.any():
        return Judged(row, f"it is off throughout, by {number(row.relative_error)}")
    if not got.isfinite().all() and budget.judge(torch.where(got.isfinite(), got, budget.truth)).status != "fail":
        bad = ~got.isfinite()  # Nothing else is wrong, so the places are known exactly, and not only by tile.
    where = places(bad, trial.oracle.slots[label].axes)
    if not row.groups:
        return Judged(row, f"it is wrong at {where}")
    if label in trial.op.outputs:
        for group, blamed in row.groups.items():
            if others := set(suspects(trial, bad.flatten(1).any(1))) - set(blamed):
                where += f" (every token of {group} {fold(others)} is among those too)"
    return Judged(row, f"{headline([row])} would explain it, at {where}")


def _judge_unnamed(trial: ReplayTrial, path: str, candidates: dict[str, Tensor]) -> Judged:
    """Judge a tensor as the result that it matches, or else as the one that it comes closest to."""
    judged = {label: _judge(trial, label, x) for label, x in candidates.items()}

    def distance(label: str) -> tuple[bool, bool, float]:
        row = judged[label].row
        return row.status != "pass", row.status != "fail", math.inf if row.budget_used is None else row.budget_used

    label = min(judged, key=distance)
    return Judged(dataclasses.replace(judged[label].row, tensor=f"{path} (taken for {label})"), judged[label].fault)


def _judge_finiteness(dump: OpDump, trial: ReplayTrial, label: str, got: Tensor) -> Judged:
    """A result that has no budget can still be seen to be NaN."""
    lacks_cotangent = label not in trial.op.outputs and not dump.cotangents
    why = f"the dump has no cotangent, d{trial.op.outputs[0]}" if lacks_cotangent else "the replay does not compute it"
    if is_finite(got):
        dump.notes.append(f"The recorded {label} is finite. Its values were not judged, since {why}.")
        return Judged(trial.row("recorded", label, "info", reason=f"finite, and not judged, since {why}"), None)
    fault = f"it is not finite at {places(~got.float().isfinite(), trial.axes(label))}"
    if lacks_cotangent:
        fault += f"; the fault may lie further on, but {why}"
    return Judged(trial.row("recorded", label, "fail", kind=Kind.NOT_FINITE, reason=fault), fault)
