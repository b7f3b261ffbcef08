"""The gate as two functions, for a test or a notebook. The kernel runs in the caller's process."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from .commands.tasks import as_asked
from .declare import Op
from .declare.space import as_text as value_as_text
from .errors import BadInput
from .harness.device import choose_device, require_backends
from .harness.machine import describe_machine
from .harness.processes import MOST_RANKS
from .ops.selection import find_kernel, find_op, select
from .report.terminal import as_text
from .result import Report, held_to_own_backward


def verify(
    op: Op | str,
    kernel: Callable[..., Any] | str | None = None,
    *,
    suite: str = "quick",
    device: str = "auto",
    pattern: str | None = None,
    seed: int = 0,
    strict: bool = False,
    forward_only: bool = False,
    where: Mapping[str, Any] | None = None,
    ranks: int | None = None,
) -> Report:
    """Check `kernel`, or else the op's own. `op` is an `Op`, or a name that `kerntwin run` takes.

    The options are those of `kerntwin run`. A wrong declaration raises a ValueError.
    """
    start, device = time.monotonic(), choose_device(device)
    from .budget.reference import forget_references
    from .checks.runner import judge_case  # This imports triton, which must wait until the device is chosen.
    from .harness.ranks.team import Launch

    require_backends(device)
    forget_references()
    if ranks is not None and not (type(ranks) is int and 1 <= ranks <= MOST_RANKS):
        raise BadInput(f"ranks: expected a count from 1 to {MOST_RANKS}, got {ranks!r}")
    by_name = isinstance(op, str) and not callable(kernel)
    find = functools.partial(as_asked, op, kernel, tuple((where or {}).items()), forward_only, ranks)
    op, launch = find_op(op) if isinstance(op, str) else op, Launch(find if by_name else None)
    op = op if kernel is None else op.with_kernel(find_kernel(kernel))
    op = op.where(where or {}).on_ranks(ranks)
    op = op.forward_only() if forward_only else op
    rows = [
        row for _, case in select([op], suite, pattern) for row in judge_case(op, case, device, seed, launch=launch)
    ]
    run = {"suite": suite, "seed": seed, "pattern": pattern, "strict": strict, "forward_only": forward_only}
    run |= {"where": {name: value_as_text(x) for name, x in where.items()}} if where else {}
    run |= {"ranks": ranks} if ranks else {}
    return Report([op.name], held_to_own_backward(rows), run | describe_machine(device), time.monotonic() - start)


def assert_matches(op: Op | str, kernel: Callable[..., Any] | None = None, **options: Any) -> Report:
    """As `verify`, but raise an AssertionError unless the report is ok. The error shows it, and has it as `report`."""
    __tracebackhide__ = True
    report = verify(op, kernel, **options)
    if not report.ok:
        error = AssertionError(as_text(report))
        error.report = report  # type: ignore[attr-defined]
        raise error
    return report
