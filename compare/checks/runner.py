"""Running the checks on one case, in this process."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..errors import BadInput, CannotJudge
from ..harness.device import is_usable, require_dtype
from ..harness.failure import KernelFailure
from ..op import Case, Op
from ..row import Kind, Row, trouble_row
from .function.exam import FunctionExam
from .optimizer.exam import OptimizerExam
from .trial import Exam, Trial


def exam_for(op: Op, case: Case, device: str, seed: int) -> Exam:
    """This is the one place that tells the kinds of op apart."""
    return (FunctionExam if op.stepper is None else OptimizerExam)(op, case, device, seed)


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
        for name, check in exam.checks():
            for row in _rows(trial, name, check):
                trial.failed |= row.status == "fail"
                yield row
                if row.kind is Kind.RAISED and not is_usable(trial.device):
                    return
    except (BadInput, CannotJudge):
        raise
    except Exception as error:
        yield trouble_row(trial.op.name, trial.case.name, name, error)
