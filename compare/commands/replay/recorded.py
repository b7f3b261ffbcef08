"""The outputs and gradients that a dump recorded, against their budgets."""

import dataclasses
import math

import torch
from torch import Tensor

from ...checks.function.groups import by_group, suspects
from ...checks.function.trial import FunctionTrial
from ...dumps.finiteness import is_finite
from ...dumps.subject import Subject
from ...errors import BadInput
from ...report.text import headline, number
from ...result import fold
from ...row import Kind, Row
from .places import places
from .unnamed import unnamed_results


def _label(trial: FunctionTrial, name: str) -> str:
    return "output" if name == trial.op.outputs[0] else name


def _exact(trial: FunctionTrial) -> set[str]:
    return {label for label, slot in trial.oracle.slots.items() if slot.exact}


def _shapes(subject: Subject, trial: FunctionTrial) -> dict[str, tuple[int, ...]]:
    """Of the results that have a budget."""
    return {label: slot.shape for label, slot in trial.oracle.slots.items() if label not in subject.summed}


def check_shapes(subject: Subject, trial: FunctionTrial) -> None:
    for name, x in subject.cotangents.items():
        if x.shape != (shape := _shapes(subject, trial).get(name)):
            raise BadInput(f"d{name}: expected the shape of {name}, {shape}, got {tuple(x.shape)}")
    for name, shape in _shapes(subject, trial).items():
        got, exact = subject.recorded.get(name), trial.oracle.slots[name].exact
        if got is not None and (
            list(got.squeeze().shape) != [n for n in shape if n != 1] or got.is_floating_point() == exact
        ):
            expected = f"{'integers' if exact else 'floats'} of shape {list(shape)}"
            raise BadInput(f"{_label(trial, name)}: expected {expected}, got {got.dtype} {list(got.shape)}")


def recorded_results(subject: Subject, trial: FunctionTrial) -> dict[str, dict[str, Tensor]]:
    """Give each recorded tensor that has a budget, as every result that it may be.

    A tensor that was recognised is listed under its result's name, and any other under its path in the dump.
    """
    shapes = _shapes(subject, trial)
    named = {name: {name: x.reshape(shapes[name])} for name, x in subject.recorded.items() if name in shapes}
    return unnamed_results(subject, shapes, _exact(trial)) | named


def _judged_unnamed(trial: FunctionTrial, path: str, candidates: dict[str, Tensor]) -> tuple[Row, str | None]:
    """Judge a tensor as the result that it matches, or else as the one that it comes closest to."""
    judged = {name: _judged(trial, name, x.to(trial.device)) for name, x in candidates.items()}

    def distance(name: str) -> tuple[bool, bool, float]:
        row = judged[name][0]
        return row.status != "pass", row.status != "fail", math.inf if row.budget_used is None else row.budget_used

    name = min(judged, key=distance)
    row, wrong = judged[name]
    return dataclasses.replace(row, tensor=f"{path} (taken for {name})"), wrong


def _judged(trial: FunctionTrial, name: str, got: Tensor) -> tuple[Row, str | None]:
    budget, verdict = trial.oracle.budgets[name], trial.oracle.judge(name, got)
    fields = verdict.figures | by_group(trial, verdict, budget.tiling)
    row = trial.row("recorded", _label(trial, name), verdict.status, **fields)
    if verdict.status != "fail":
        return row, None
    if verdict.tiles is None:
        return row, row.reason
    bad = budget.tiling.per_index(verdict.tiles, got.ndim) > 1 if got.ndim else verdict.tiles > 1
    if not bad.any():
        return row, f"it is off throughout, by {number(row.relative_error)}"
    if not got.isfinite().all():  # Then the tokens are known exactly, not only by tile.
        exact = budget.judge(torch.where(got.isfinite(), got, budget.truth))
        bad = ~got.isfinite() if exact.status != "fail" else bad
    where = places(bad, trial.axes(name))
    for group, blamed in (row.groups or {}).items() if name in trial.op.outputs else ():
        if others := set(suspects(trial, bad.flatten(1).any(1))) - set(blamed):
            where += f" (every token of {group} {fold(others)} is among those too)"
    return row, f"{headline([row])} would explain it, at {where}" if row.groups else f"it is wrong at {where}"


def _only_finite(subject: Subject, trial: FunctionTrial, name: str, got: Tensor) -> tuple[Row, str | None]:
    """A result that has no budget can still be seen to be NaN."""
    no_cotangent = name not in trial.op.outputs and not subject.cotangents
    why = f"the dump has no cotangent, d{trial.op.outputs[0]}" if no_cotangent else "the replay does not compute it"
    if is_finite(got):
        subject.notes.append(f"The recorded {name} is finite. Its values were not judged, since {why}.")
        return trial.row("recorded", name, "info", reason=f"finite, and not judged, since {why}"), None
    where = f"it is not finite at {places(~got.float().isfinite(), trial.axes(name))}"
    reason = where + f"; the fault may lie further on, but {why}" * no_cotangent
    return trial.row("recorded", name, "fail", kind=Kind.NOT_FINITE, reason=reason), reason


def judge_recorded(subject: Subject, trial: FunctionTrial) -> tuple[list[Row], str | None]:
    """A row for each, and what is wrong with the first that is wrong."""
    shapes = _shapes(subject, trial)
    found = [
        _judged(trial, name, x.to(trial.device).reshape(shapes[name]))
        if name in shapes
        else _only_finite(subject, trial, name, x)
        for name, x in subject.recorded.items()
    ]
    for path, candidates in unnamed_results(subject, shapes, _exact(trial)).items():
        found.append(_judged_unnamed(trial, path, candidates))
    wrong = [(row.tensor, what) for row, what in found if what]
    if not wrong:
        return [row for row, _ in found], None
    others = f". Also wrong: {', '.join(name for name, _ in wrong[1:])}" * (len(wrong) > 1)
    return [row for row, _ in found], f"the dump's own {wrong[0][0]} does not match: {wrong[0][1]}{others}"
