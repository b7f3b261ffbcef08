"""In a worker: swap one device function for its mutant, and see whether the gate fails."""

import contextlib
import dataclasses
import functools
import importlib
import linecache
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import triton

from ...checks.runner import check_trial
from ...checks.trial import Trial
from ...ops.selection import find_op
from ...result import Row
from .rules import Mutation


class Mutant(NamedTuple):
    module: str
    function: str
    mutation: Mutation
    cases: tuple[tuple[str, str], ...]  # (op, case), for those that run the function, cheapest first


@contextlib.contextmanager
def _planted(mutant: Mutant) -> Iterator[None]:
    namespace = vars(importlib.import_module(mutant.module))
    original, source, filename = namespace[mutant.function], mutant.mutation.source + "\n", "<mutant>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)  # Triton reads the source.
    defined: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), namespace, defined)
    replacement = triton.jit(defined[mutant.function])
    package = mutant.module.split(".")[0]
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.split(".")[0] == package and vars(module).get(mutant.function) is original:
                stack.enter_context(mock.patch.object(module, mutant.function, replacement))
        yield


def _first_failure(trial: Trial) -> Row | None:
    trial.forget_kernel()
    return next((row for row in check_trial(trial) if row.status == "fail"), None)


@functools.cache
def _trial(spec: str, name: str, seed: int) -> tuple[Trial, Row | None]:
    """Kept from one mutant to the next, with its budgets, and with the row that fails when no mutant is planted."""
    op = find_op(spec)
    trial = Trial(op, next(case for case in op.cases if case.name == name), "cpu", seed)
    return trial, _first_failure(trial)


def try_mutant(mutant: Mutant, seed: int) -> Row | None:
    """The first row that fails, or None if the mutant survives."""
    for spec, case in mutant.cases:
        trial, anyway = _trial(spec, case, seed)
        if anyway:  # Such a case would catch everything.
            return dataclasses.replace(anyway, check="baseline", reason=f"{spec} {case} fails with no mutant planted")
        with _planted(mutant):
            if row := _first_failure(trial):
                return row
    return None
