"""Judging a request in the caller's own process, as `verify` and the pytest plugin do."""

import time
from collections.abc import Iterable

from ..declare import BaseOp, Case
from ..errors import BadInput
from ..harness.device import require_backends
from ..harness.machine import describe_machine
from ..harness.processes import MOST_RANKS
from ..result import Report, held_to_own_backward
from .request import RunRequest


def judge_here(request: RunRequest, op: BaseOp, cases: Iterable[Case]) -> Report:
    """The report on these cases of the op that the request has prepared."""
    from ..budget.reference import forget_references
    from ..checks.runner import judge_case  # This imports triton, which must wait until the device is chosen.
    from ..harness.ranks.team import Launch

    if request.ranks and request.ranks > MOST_RANKS:
        raise BadInput(f"ranks: expected a count from 1 to {MOST_RANKS}, got {request.ranks}")
    start = time.monotonic()
    require_backends(request.device)
    forget_references()
    launch = Launch(request.prepare if request.is_by_name else None)
    rows = [row for case in cases for row in judge_case(op, case, request.device, request.seed, launch=launch)]
    run = request.as_run_info() | describe_machine(request.device)
    return Report([op.name], held_to_own_backward(rows), run, time.monotonic() - start)
