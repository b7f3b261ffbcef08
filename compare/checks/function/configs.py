"""Every launch config that could be picked, not only the one that this size and this card pick."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from ...result import Row
from ..trial import KernelFailure, Trial
from .determinism import compare_runs


@contextlib.contextmanager
def _autotuners_take(index: int, counts: list[int]) -> Iterator[None]:
    """Make each Triton autotuner launch its config `index`, and note how many configs each one has."""
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.errors import OutOfResources

    tuned = Autotuner.run

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        candidates, configs = self.prune_configs(kwargs), self.configs
        counts.append(len(candidates))
        for shift in range(len(candidates)):
            self.configs = [candidates[(index + shift) % len(candidates)]]
            try:
                return tuned(self, *args, **kwargs)
            except OutOfResources:  # The autotuner could not pick this one either.
                if shift == len(candidates) - 1:
                    raise
            finally:
                self.configs = configs

    with mock.patch.object(Autotuner, "run", run):
        yield


def _verify(trial: Trial, name: str, forcing: Callable[[], AbstractContextManager[Any]]) -> Row:
    try:
        with forcing():
            run = trial.run(poison=True)
            repeat = None if trial.device == "cpu" else compare_runs(trial, "configs", run, trial.run(), name)
    except KernelFailure as failure:
        return trial.failure_row("configs", failure, name)
    row = trial.worst_row("configs", run, failed=f"with launch {name}", tensor=name)
    return repeat if repeat and row.status != "fail" else row


def configs(trial: Trial) -> Iterator[Row]:
    for i, forcing in enumerate(trial.op.configs):
        yield _verify(trial, f"config {i}", forcing)
    if trial.op.configs:
        return
    counts: list[int] = []
    index = 0
    while index == 0 or index < max(counts, default=0):
        row = _verify(trial, f"autotuner config {index}", lambda i=index: _autotuners_take(i, counts))  # type: ignore[misc]
        if max(counts, default=0) > 1:
            yield row
        index += 1
