"""One replay, from a path to a report."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ...dumps.reading import MAX_GIB, save_dump
from ...errors import BadInput
from ...files import check_writable
from ...harness.device import choose_device, require_backends
from ...harness.machine import describe_machine
from ...op import Op
from ...ops.selection import find_kernel, find_op
from ...result import Report

INTERPRETER_ELEMENTS = 2**23  # Above this many input elements, the interpreter runs only when asked.


def _elements(inputs: Mapping[str, Any]) -> int:
    return sum(x.numel() for x in inputs.values() if isinstance(x, Tensor))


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
) -> Report:
    """Diagnose a dump. `report.run` holds `diagnosis`, its `sentence`, and the `evidence` as tables."""
    start, device = time.monotonic(), choose_device(device)
    from ...budget.reference import forget_references
    from ...dumps.subject import Subject, open_dump
    from ...ops import OPS  # These import triton, which must wait until the device is chosen.
    from .diagnose import diagnose
    from .shrink import shrink

    if shrink_to is not None:
        check_writable(shrink_to)
        if Path(shrink_to).exists():
            raise BadInput(f"{shrink_to} exists already: name another file for --shrink")
    require_backends(device)
    forget_references()
    subject = open_dump(path, OPS, find_op(op) if isinstance(op, str) else op, settings, renames, max_gib)
    if kernel is not None:
        subject = subject._replace(op=subject.op.with_kernel(find_kernel(kernel)))
    if tp is not None and subject.replay.partition is None:
        raise BadInput(f"--tp: {subject.op.name} has no tensor-parallel form")

    def examine(subject: Subject, evidence: bool) -> Any:
        run = run_kernel or kernel is not None or device == "cuda" or _elements(subject.inputs) <= INTERPRETER_ELEMENTS
        return diagnose(subject, Path(path).name, device, run, evidence, tp if evidence else None)

    found = examine(subject, True)
    notes = list(subject.notes)
    if shrink_to is not None and found.name == "ok":
        notes.append("Nothing failed, so there is nothing to shrink.")
    elif shrink_to is not None and any(row.check == "partition" and row.status == "fail" for row in found.rows):
        notes.append("A fault that needs --tp cannot be shrunk.")
    elif shrink_to is not None:
        whole = subject if found.name == "recorded_output_wrong" else subject._replace(recorded=None)
        small = shrink(whole, lambda candidate: examine(candidate, False).signature == found.signature)
        save_dump(shrink_to, small.entries())
        notes.append(
            f"Shrunk from {_elements(subject.inputs):,} elements to {_elements(small.inputs):,}, in {shrink_to}."
        )
    run = {"diagnosis": found.name, "sentence": found.sentence, "dump": str(path), "notes": notes}
    run |= {"evidence": [dataclasses.asdict(table) for table in found.findings.tables], **describe_machine(device)}
    return Report([subject.op.name], found.rows, run, round(time.monotonic() - start, 1))
