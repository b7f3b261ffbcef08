"""Batch invariance: a row keeps its bits whatever else is in the batch, and a sequence however it is cut.

`finding` works out where a case's rows lie, `batches` makes other batches of them, `rows` compares the kernel's calls
on those, and `cuts` does the same for the parts of a sequence.
"""

import contextlib
from collections.abc import Iterator

from ....harness.patches.even_dots import even_dots
from ....row import Kind, Row
from ..trial import FunctionTrial
from .cuts import cut_invariance
from .rows import row_invariance


def invariance(trial: FunctionTrial, check: str) -> Iterator[Row]:
    """`check` is "batch_invariance", or "row_invariance" for the rows alone."""
    if trial.case.window:
        yield trial.row(check, "", "info", reason="the case is too large to call in other batches")
    elif trial.oracle.random_labels:
        reason = "the results are random, so two calls cannot be compared"
        yield trial.row(check, "", "unsupported", kind=Kind.UNAVAILABLE, reason=reason)
    else:
        with even_dots() if trial.device == "cpu" else contextlib.nullcontext():
            rows = list(row_invariance(trial, check))
            if check == "batch_invariance":
                rows += cut_invariance(trial, check)
        yield from rows
