"""A CUDA graph that was captured on some values must be right when it is replayed on others, or refuse the capture.

A replay runs none of the kernel's host code. So it shows a launch on the wrong stream, a value that was read on the
host and kept, and a buffer that is zeroed only once.
"""

from collections.abc import Iterator
from unittest import mock

import torch
from torch import Tensor

from ...harness import cuda_graph
from ...harness.caller import Run, call_plainly
from ...harness.conditions import calling_kernel
from ...harness.failure import KernelFailure
from ...harness.poison import between_bands
from ...row import Row
from .sequences import fill, other_values
from .trial import FunctionTrial

_FAILED = "when its CUDA graph is replayed on new values"


def _replayed(trial: FunctionTrial, backward: bool) -> Run:
    """Capture on other values, replay on those, and then replay on the case's own."""
    own, own_cotangents = trial.call.tensors, trial.oracle.cotangents
    static = trial.call.paths_under(trial.op.static)  # These count as shapes, which a graph fixes.
    other = other_values(trial) | {path: own[path] for path in static}
    other_cotangents = {path: -x.float() / 2 for path, x in own_cotangents.items()}
    tensors, cotangents = between_bands(own), between_bands(own_cotangents)

    def fill_with_others() -> None:
        fill(tensors, other)
        fill(cotangents, other_cotangents)

    def step() -> dict[str, Tensor]:
        with torch.set_grad_enabled(backward):
            return call_plainly(trial, trial.oracle.outputs, tensors, cotangents if backward else None)

    with calling_kernel(trial):
        replay, results = cuda_graph.capture(step, fill_with_others)
        replay()
        fill(tensors, own)
        fill(cotangents, own_cotangents)
        replay()
    return Run({label: x.clone() for label, x in results.items()}, {})


def _as_if_capturing(trial: FunctionTrial) -> Run:
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True):
        return trial.run()


def replays(trial: FunctionTrial) -> Iterator[Row]:
    """Both passes in one graph, as in training. If that cannot be captured, the forward alone, as in serving."""
    has_backward = bool(trial.call.gradients) and not trial.first.backward_failure
    for backward in (True, False) if has_backward else (False,):
        try:
            run = _replayed(trial, backward)
        except KernelFailure as failure:
            if not failure.is_loud(trial.device):
                raise
            what = "be captured in a CUDA graph with its backward" if backward else "be captured in a CUDA graph"
            yield trial.declined_row("graphed", what, failure)
        else:
            yield trial.row_of_another_way("graphed", run, lambda: _as_if_capturing(trial), _FAILED)
            return


def graphed(trial: FunctionTrial) -> Iterator[Row]:
    if trial.device == "cuda" and not trial.case.window:  # A windowed case is too large to hold three times.
        yield from replays(trial)
