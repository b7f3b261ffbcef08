"""Running the checks on one case, in this process."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..declare import BaseOp, Case, Op, OptimizerOp, Space
from ..declare.case import Choice
from ..declare.space import as_text
from ..errors import BadInput, CannotJudge
from ..harness.device import is_usable, require_dtype
from ..harness.failure import KernelFailure
from ..harness.ranks.team import Launch
from ..row import Kind, Row, trouble_row
from .accepted import AcceptedChoices
from .function.exam import FunctionExam
from .function.ranks import ShardedExam
from .function.reach import axis_lengths, unset_parameters
from .function.trial import FunctionTrial
from .optimizer.exam import OptimizerExam, ShardedOptimizerExam
from .trial import Exam, Trial


def exam_for(op: BaseOp, case: Case, device: str, seed: int, launch: Launch | None = None) -> Exam:
    """The exam for this kind of op and case. This is the one place that tells the kinds apart."""
    op.check_case(case)
    if op.only_sharded and not case.ranks:
        raise BadInput(f"op {op.name} has a sharded kernel, which only `kerntwin run` and `verify` can call")
    if isinstance(op, OptimizerOp):
        if case.ranks:
            return ShardedOptimizerExam(op, case, device, seed, launch or Launch())
        return OptimizerExam(op, case, device, seed)
    assert isinstance(op, Op)
    if case.ranks:
        return ShardedExam(op, case, device, seed, launch or Launch())
    return FunctionExam(op, case, device, seed)


def unavailable(case: Case, device: str) -> str | None:
    """Why this device cannot run the case, if it cannot."""
    return require_dtype(device, case.dtype) or ("it needs a GPU" if case.gpu_gib and device == "cpu" else None)


def _rows(trial: Trial[BaseOp], name: str, check: Callable[[Any], Iterator[Row]]) -> Iterator[Row]:
    try:
        yield from torch.enable_grad()(check)(trial)
    except KernelFailure as failure:
        yield trial.failure_row(name, failure)


def examine(exam: Exam) -> Iterator[Row]:
    """Every row of one case. Only a wrong declaration, or a machine that cannot judge at all, raises."""
    trial, name = exam.trial, "inputs"
    if why := unavailable(trial.case, trial.device):
        yield trial.row("accuracy", "", "unsupported", kind=Kind.UNAVAILABLE, reason=why)
        return
    try:
        with contextlib.closing(exam.checks()) as checks:  # type: ignore[type-var]
            for name, check in checks:
                for row in _rows(trial, name, check):
                    trial.failed |= row.status == "fail"
                    yield row
                    if row.kind is Kind.RAISED and not is_usable(trial.device):
                        return
                    if row.kind is Kind.OUT_OF_ROOM and trial.device == "cuda":  # A kept CUDA graph may now fault.
                        return
    except (BadInput, CannotJudge):
        raise
    except Exception as error:
        if trial.fatal_failure is None:
            yield trouble_row(trial.op.name, trial.case.name, name, error)
    if isinstance(trial.fatal_failure, KernelFailure):  # A check may pass over a call that fails, but not over this.
        yield trial.failure_row(name, trial.fatal_failure)


# What is known of the last op that refused a case. The op is held too, so that no other object can get its id.
_accepted: dict[tuple[int, str], tuple[BaseOp, AcceptedChoices]] = {}


def _accepted_choices(op: BaseOp, space: Space, device: str) -> AcceptedChoices:
    if (key := (id(op), device)) not in _accepted:
        _accepted.clear()
        _accepted[key] = op, AcceptedChoices(space, lambda case: exam_for(op, case, device, 0).probe())
    return _accepted[key][1]


def _as_texts(choice: Choice) -> dict[str, str] | None:
    return {name: as_text(value) for name, value in choice.items()} or None


def _was_refused(row: Row) -> bool:
    return row.kind is Kind.REFUSED and row.status == "unsupported"


def _with_reach(exam: Exam) -> Iterator[Row]:
    """The exam's rows. The first that judges or refuses a function's call says how far that call reached."""
    trial = exam.trial
    is_said = trial.op.own_kernel
    for row in examine(exam):
        is_about_the_call = row.decides or (_was_refused(row) and row.check == "accuracy")
        if is_about_the_call and not is_said and isinstance(trial, FunctionTrial):
            is_said = True
            yield dataclasses.replace(row, lengths=axis_lengths(trial), unset=unset_parameters(trial) or None)
        else:
            yield row


def _substitutes(op: BaseOp, case: Case, device: str) -> Iterator[tuple[Case, Choice]]:
    """Cases to try in place of one that the kernel refused, each with the values in which it differs."""
    for dtype in case.other_dtypes:
        yield dataclasses.replace(case, dtype=dtype), {"dtype": dtype}
    if op.space and case.choice and (nearest := _accepted_choices(op, op.space, device).nearest(case.choice)):
        if changed := {name: value for name, value in nearest.items() if value != case.choice[name]}:
            yield dataclasses.replace(op.space.case(nearest), name=case.name, checks=case.checks), changed


def judge_case(
    op: BaseOp, case: Case, device: str, seed: int, explains: bool = True, launch: Launch | None = None
) -> Iterator[Row]:
    """The rows of one case, as `examine` gives them.

    A case that the kernel refuses is tried again in its `other_dtypes`, and a generated one at the nearest choice that
    the kernel accepts. A last row says which values were judged.
    """
    exam, was_judged, was_refused = exam_for(op, case, device, seed, launch), False, False
    exam.trial.explains = explains
    for row in _with_reach(exam):
        was_judged |= row.decides
        was_refused |= _was_refused(row)
        yield row
    changed: Choice = {}
    if was_refused and not was_judged:
        for other, changed in _substitutes(op, case, device):
            exam = exam_for(op, other, device, seed, launch)
            exam.trial.explains = explains
            instead = "with " + ", ".join(f"{name}={as_text(value)}" for name, value in changed.items())
            for row in _with_reach(exam):
                was_judged |= row.decides
                if row.status == "fail":
                    yield dataclasses.replace(row, reason=f"{instead}: {row.reason}")
                elif was_judged or not _was_refused(row):
                    yield row
            if was_judged:
                break
    if was_judged and op.space and case.choice:
        refused = {name: case.choice[name] for name in changed}
        yield exam.trial.row("choice", "", "info", choice=_as_texts(exam.trial.choice), refused=_as_texts(refused))
