"""One replay, from a path to a report."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...declare import Op
from ...dumps.reading import MAX_GIB, read_dump
from ...errors import BadInput
from ...files import check_writable
from ...harness.device import choose_device, require_backends
from ...harness.machine import describe_machine
from ...ops.selection import find_kernel
from ...result import Report
from ...workers.interrupts import INTERRUPTS
from .work import Work

INTERPRETER_ELEMENTS = 2**23  # Above this many input elements, the interpreter runs only when asked.


def replay_dump(
    path: str | Path,
    *,
    op: Op | str | None = None,
    kernel: Callable[..., Any] | str | None = None,
    settings: Mapping[str, Any] | None = None,
    renames: Mapping[str, str] | None = None,
    device: str = "auto",
    tp: int | None = None,
    run_kernel: bool = False,
    shrink_to: str | Path | None = None,
    max_gib: float = MAX_GIB,
    under: str | None = None,
    progress: bool = False,
) -> Report:
    """Diagnose a dump. `report.run` holds `diagnosis`, its `sentence`, and the `evidence` as tables."""
    start, device, work, interrupted = time.monotonic(), choose_device(device), Work(), False
    if shrink_to is not None:
        check_writable(shrink_to)
        if Path(shrink_to).exists():
            raise BadInput(f"{shrink_to} exists already: name another file for --shrink")
    try:
        with work.shown() if progress else contextlib.nullcontext():
            values = read_dump(path, max_gib)
            from ...budget.reference import forget_references
            from .request import Request  # This imports triton, which must wait until the device is chosen.

            require_backends(device)
            forget_references()
            limit = None if run_kernel or kernel is not None or device == "cuda" else INTERPRETER_ELEMENTS
            code = None if kernel is None else find_kernel(kernel)
            request = Request(Path(path), op, code, dict(settings or {}), device, tp, limit, shrink_to, work)
            request.answer(values, renames or {}, under)
    except KeyboardInterrupt:
        if not (progress and INTERRUPTS.received):  # In a notebook or a test, it must go on upwards.
            raise
        interrupted = True
        work.notes.append(f"It was interrupted while {work.doing}.")
    run = {**work.verdict, "dump": str(path), "notes": work.notes}
    run |= {"evidence": [dataclasses.asdict(table) for table in work.tables], **describe_machine(device)}
    return Report(work.ops, work.rows, run, round(time.monotonic() - start, 1), interrupted)
