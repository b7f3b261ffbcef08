"""The gate as two functions, for a test or a notebook. The kernel runs in the caller's process."""

import time
from collections.abc import Callable
from typing import Any

from .harness.device import choose_device, describe_machine, require_backends
from .op import Op
from .ops.selection import find_op, select
from .report.terminal import as_text
from .result import Report


def verify(
    op: Op | str,
    kernel: Callable[..., Any] | None = None,
    *,
    suite: str = "quick",
    device: str = "auto",
    pattern: str | None = None,
    seed: int = 0,
) -> Report:
    """Check `kernel`, or else the op's own. `op` is an `Op`, or a name that `kerntwin run` takes."""
    start, device = time.monotonic(), choose_device(device)
    from .checks.runner import check_case  # This imports triton, which must wait until the device is chosen.

    require_backends(device)
    op = find_op(op) if isinstance(op, str) else op
    op = op if kernel is None else op.with_kernel(kernel)
    rows = [row for _, case in select([op], suite, pattern) for row in check_case(op, case, device, seed)]
    run = {"suite": suite, "seed": seed, "pattern": pattern, **describe_machine(device)}
    return Report([op.name], rows, run, time.monotonic() - start)


def assert_matches(op: Op | str, kernel: Callable[..., Any] | None = None, **options: Any) -> Report:
    """As `verify`, but raise an AssertionError unless the report is ok. The error shows it, and has it as `report`."""
    __tracebackhide__ = True
    report = verify(op, kernel, **options)
    if not report.ok:
        error = AssertionError(as_text(report))
        error.report = report  # type: ignore[attr-defined]
        raise error
    return report
