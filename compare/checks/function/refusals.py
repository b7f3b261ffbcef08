"""What a refusal means. A kernel may refuse shapes, dtypes, options and strides. It may not refuse values."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...budget.reference import Constants
from ...declare import Case
from ...declare.drawn import DrawnCall
from ...harness.failure import KernelFailure
from ...harness.poison import between_bands
from ...row import Kind, Row
from .layout import make_dense_if_refused
from .sequences import fill
from .trial import FunctionTrial

_MILD_SIZES = (1, 2**-5)


def _form(drawn: DrawnCall) -> object:
    """All that a kernel may refuse of a call. A static tensor, such as `cu_seqlens`, counts as a shape."""
    constants = Constants.of(drawn.call, drawn.op.static).as_text() or object()
    return constants, [(slot.shape, slot.dtype) for slot in drawn.call.inputs.values()]


def _similar_cases(trial: FunctionTrial) -> list[Case]:
    """Cases that may have the same form, with other values in their integers too."""
    op, case = trial.op, trial.case
    if case.gpu_gib:
        return []
    if op.space and case.choice:
        usual = case.choice | {name: values[0] for name, values in op.space.regimes.items()}
        return [op.space.case(usual)] if usual != case.choice and op.space.allows(usual) else []
    listed = (other for other in op.cases if not (other.choice or other.gpu_gib or other.ranks))
    return [other for other in listed if other.dtype is case.dtype and other.name != case.name]


def _easier_values(trial: FunctionTrial) -> Iterator[dict[str, Tensor]]:
    """Other values for the case's tensors: mild floats with the same signs, and then those of similar cases."""
    floats = {
        path: x
        for path, x in trial.call.tensors.items()
        if x.is_floating_point() and x.ndim and x.dtype is not torch.float4_e2m1fn_x2
    }
    draw = trial.draw("mild values")
    for size in _MILD_SIZES:
        yield {
            path: draw.uniform(*x.shape, low=size / 4, high=size / 2, dtype=torch.float32).copysign(x.float())
            for path, x in floats.items()
        }
    for case in _similar_cases(trial):
        other = DrawnCall(trial.op, case, trial.device, trial.seed)
        if _form(other) == _form(trial):
            yield other.call.tensors


def _accepts(trial: FunctionTrial, values: dict[str, Tensor], backward: bool) -> bool:
    tensors = between_bands(trial.call.tensors)
    fill(tensors, values)
    try:
        return not trial.run(trial.call.with_tensors(tensors), backward=backward).backward_failure
    except KernelFailure:
        return False


def _of_values(failure: KernelFailure) -> KernelFailure:
    """The same refusal as a fault. A model that meets such values in training would stop."""
    fault = KernelFailure(
        Kind.REFUSED_VALUES, f"{failure}. It accepts other values at these shapes, dtypes and options"
    )
    fault.origin = failure.origin
    return fault


def _refuses_values(trial: FunctionTrial, failure: KernelFailure, backward: bool) -> bool:
    row = trial.failure_row("gradients" if backward else "accuracy", failure)
    if row.kind is not Kind.REFUSED or row.status == "fail" or trial.case.window:
        return False
    return any(_accepts(trial, values, backward) for values in _easier_values(trial))


def _forward_failure(trial: FunctionTrial) -> KernelFailure | None:
    try:
        trial.first  # noqa: B018 (This makes the call.)
    except KernelFailure as failure:
        return failure
    return None


def first_call(trial: FunctionTrial) -> Iterator[Row]:
    """Make the call that is judged for accuracy. If the kernel raises, find out whether it may."""
    failure = _forward_failure(trial)
    if failure and (row := make_dense_if_refused(trial, failure, backward=False)):
        yield row
        failure = _forward_failure(trial)
    if not failure and trial.first.backward_failure:
        if row := make_dense_if_refused(trial, trial.first.backward_failure, backward=True):
            yield row
            failure = _forward_failure(trial)
    if failure:
        raise _of_values(failure) if _refuses_values(trial, failure, backward=False) else failure
    if (failure := trial.first.backward_failure) and _refuses_values(trial, failure, backward=True):
        yield trial.failure_row("gradients", _of_values(failure))


def without_refusals(check: Callable[[FunctionTrial], Iterator[Row]]) -> Callable[[FunctionTrial], Iterator[Row]]:
    """For a check whose calls differ from the first, which the kernel took, in their values and static tensors."""

    def rows(trial: FunctionTrial) -> Iterator[Row]:
        try:
            yield from check(trial)
        except KernelFailure as failure:
            if failure.kind is Kind.REFUSED and not trial.call.paths_under(trial.op.static):
                raise _of_values(failure) from failure
            raise

    return rows
