"""A kernel often has other code for a call that needs no gradient, or only some. That must be right too."""

import functools
from collections.abc import Iterator

import torch

from ...harness.caller import Run, TorchCaller
from ...harness.failure import KernelFailure
from ...harness.poison import between_bands
from ...row import Row
from .trial import FunctionTrial


def _under_no_grad(trial: FunctionTrial) -> Run:
    """As in a model's evaluation, the inputs that are trained still require their gradients."""
    tensors = between_bands(trial.call.tensors)
    for slot in trial.call.gradients.values():
        tensors[slot.path].requires_grad_()
    with torch.no_grad():
        return trial.run(trial.call.with_tensors(tensors), backward=False)


def _under_inference_mode(trial: FunctionTrial) -> Run:
    """As in a server, the inputs are inference tensors, which have no version counter."""
    with torch.inference_mode():
        return trial.run(trial.call.with_tensors(between_bands(trial.call.tensors)), backward=False)


def no_grad(trial: FunctionTrial) -> Iterator[Row]:
    for mode, call in (("no_grad", _under_no_grad), ("inference_mode", _under_inference_mode)):
        try:
            run = call(trial)
        except KernelFailure as failure:
            if failure.is_loud(trial.device) and not trial.op.differentiable:  # It may itself be a backward.
                yield trial.declined_row("no_grad", f"run under torch.{mode}()", failure)
            else:
                yield trial.failure_row("no_grad", failure, mode)
        else:
            yield trial.row_of_another_way(
                "no_grad", run, functools.partial(call, trial), f"under torch.{mode}()", mode
            )


def frozen(trial: FunctionTrial) -> Iterator[Row]:
    """Each input in turn needs no gradient. The outputs and the other gradients must not change."""
    gradients = trial.call.gradients
    if len(gradients) < 2 or trial.first.backward_failure:
        return
    for slot in gradients.values():
        caller = TorchCaller(trial, trial.oracle.outputs, trial.oracle.cotangents, frozen=(slot.path,))
        try:
            run = caller(poison=True)
        except KernelFailure as failure:
            yield trial.failure_row("frozen", failure, slot.path)
            continue
        if run.has_no_gradient and _only_gradient_that_matters(trial, slot.label):
            run = Run(run.results, {})
        row = trial.row_of_another_way("frozen", run, caller, f"with {slot.path} frozen", slot.path)
        yield row
        if row.status == "fail":
            return


def _only_gradient_that_matters(trial: FunctionTrial, label: str) -> bool:
    """Whether the outputs depend on no other input, and so rightly carry no gradient once this one is frozen."""
    return not any(trial.oracle.truths[other].any() for other in trial.call.gradients if other != label)
