"""Every launch config that could be picked, not only the one that this size and this card pick."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from ...harness.failure import KernelFailure
from ...harness.patches import autotuners_take
from ...row import Kind, Row
from .determinism import compare_runs
from .trial import FunctionTrial


def _verify(trial: FunctionTrial, name: str, forcing: Callable[[], AbstractContextManager[Any]]) -> Row:
    try:
        with forcing():
            run = trial.run(poison=True)
            if run.backward_failure and run.backward_failure.kind is Kind.REFUSED and name in trial.op.configs:
                raise run.backward_failure
            repeat = None if trial.device == "cpu" else compare_runs(trial, "configs", run, trial.run(), name)
    except KernelFailure as failure:
        if failure.kind is Kind.REFUSED and name in trial.op.configs:  # No call like this one can take that path.
            return trial.row("configs", name, "info", reason=str(failure))
        return trial.failure_row("configs", failure, name)
    row = trial.worst_row("configs", run, failed=f"with launch {name}", tensor=name)
    return repeat if repeat and row.status != "fail" else row


def configs(trial: FunctionTrial) -> Iterator[Row]:
    for name, forcing in trial.op.configs.items():
        yield _verify(trial, name, forcing)
    if trial.op.configs:
        return
    counts: list[int] = []  # Each autotuner that runs adds its number of configs.
    index = 0
    while index == 0 or index < max(counts, default=0):
        row = _verify(trial, f"autotuner config {index}", functools.partial(autotuners_take, index, counts))
        if max(counts, default=0) > 1:
            yield row
        index += 1
