"""Running the checks on one case, in this process."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..declare import BaseOp, Case, Op, OptimizerOp
from ..declare.case import Choice
from ..declare.space import as_text
from ..errors import BadInput, CannotJudge
from ..harness.device import is_usable, require_dtype
from ..harness.failure import KernelFailure
from ..harness.ranks.team import Launch
from ..row import Kind, Row, trouble_row
from .function.exam import FunctionExam
from .function.ranks import ShardedExam
from .narrowing import Narrowing
from .optimizer.exam import OptimizerExam, ShardedOptimizerExam
from .trial import Exam, Trial


def exam_for(op: BaseOp, case: Case, device: str, seed: int, launch: Launch | None = None) -> Exam:
    """This is the one place that tells the kinds of op apart."""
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


def _rows(trial: Trial, name: str, check: Callable[[Any], Iterator[Row]]) -> Iterator[Row]:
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
        yield trouble_row(trial.op.name, trial.case.name, name, error)


_narrowings: dict[tuple[int, str], tuple[BaseOp, Narrowing]] = {}  # of the last op that refused a case


def _narrowing(op: BaseOp, device: str) -> Narrowing:
    assert op.space is not None
    if (key := (id(op), device)) not in _narrowings:
        _narrowings.clear()
        _narrowings[key] = op, Narrowing(op.space, lambda case: exam_for(op, case, device, 0).probe())
    return _narrowings[key][1]


def _as_texts(choice: Choice) -> dict[str, str] | None:
    return {name: as_text(x) for name, x in choice.items()} or None


def judge_case(
    op: BaseOp, case: Case, device: str, seed: int, explains: bool = True, launch: Launch | None = None
) -> Iterator[Row]:
    """As `examine`. A generated case also says what it covered, and if refused, is tried within what is accepted."""
    exam, decided, refused = exam_for(op, case, device, seed, launch), False, False
    exam.trial.explains = explains
    for row in examine(exam):
        decided, refused = decided or row.decides, refused or (row.kind, row.status) == (Kind.REFUSED, "unsupported")
        yield row
    if not (op.space and case.choice):
        return
    moved: Choice = {}
    if refused and not decided and (nearest := _narrowing(op, device).nearest(case.choice)):
        moved = {name: x for name, x in case.choice.items() if x != nearest[name]}
        other = dataclasses.replace(op.space.case(nearest), name=case.name, checks=case.checks)
        exam = exam_for(op, other, device, seed)
        exam.trial.explains = explains
        instead = "with " + ", ".join(f"{name}={as_text(nearest[name])}" for name in moved)
        for row in examine(exam) if moved else ():
            decided |= row.decides
            yield dataclasses.replace(row, reason=f"{instead}: {row.reason}") if row.status == "fail" else row
    if decided:
        yield exam.trial.row("choice", "", "info", choice=_as_texts(exam.trial.choice), refused=_as_texts(moved))
