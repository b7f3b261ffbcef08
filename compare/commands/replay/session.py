"""One replay, from a path to a report."""

import contextlib
import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path

from ...declare import BaseOp, Kernel
from ...dumps.editing import edited
from ...dumps.reading import MAX_GIB, read_dump
from ...errors import BadInput
from ...files import check_writable
from ...harness.device import choose_device, require_backends
from ...harness.machine import describe_machine
from ...ops.selection import find_kernel, find_op
from ...result import Report
from ...run_info import RunInfo
from ...workers.interrupts import INTERRUPTS
from .state import ReplayState

INTERPRETER_ELEMENTS = 2**23  # Above this many input elements, the interpreter runs only when asked.


def replay_dump(
    path: str | Path,
    *,
    op: BaseOp | str | None = None,
    kernel: Kernel | str | None = None,
    settings: Mapping[str, object] | None = None,
    renames: Mapping[str, str] | None = None,
    device: str = "auto",
    tp: int | None = None,
    run_kernel: bool = False,
    shrink_to: str | Path | None = None,
    max_gib: float = MAX_GIB,
    under: str | None = None,
    progress: bool = False,
) -> Report:
    """Diagnose a dump, as `kerntwin replay` does.

    Args:
        path: the dump, a .pt, .safetensors or .npz file.
        op: the op, its name, or MODULE:NAME. By default, the entries' names tell which built-in op it is.
        kernel: a kernel to judge in place of the op's, or its MODULE:NAME. For a dump with no op, the code to rerun.
        settings: scalars that the dump lacks or has wrong, by name. None leaves an entry out.
        renames: by an entry's name in the dump, the name that the op has for it.
        device: "cpu", "cuda" or "auto".
        tp: for MoE-LoRA, also check the shards for this many tensor-parallel ranks.
        run_kernel: with no GPU, run our kernel in the interpreter even on a large dump.
        shrink_to: a new file, for a small dump that fails in the same way.
        max_gib: the size of the largest dump to read.
        under: the group to read, in a dump that holds several calls.
        progress: say on stderr what the replay is doing.

    Returns:
        The report. Its `run` holds the `diagnosis` and its `sentence`, and its `tables` hold the evidence.

    Example:
        >>> report = compare.replay_dump("nan.pt")
        >>> report.run["diagnosis"]
        'unstable_math'
    """
    start, device, state, interrupted = time.monotonic(), choose_device(device), ReplayState(), False
    if shrink_to is not None:
        check_writable(shrink_to)
        if Path(shrink_to).exists():
            raise BadInput(f"{shrink_to} exists already: name another file for --shrink")
    try:
        with state.showing_progress() if progress else contextlib.nullcontext():
            values = read_dump(path, max_gib)
            from ...budget.reference import forget_references
            from .replayer import Replayer  # This imports triton, which must wait until the device is chosen.

            require_backends(device)
            forget_references()
            replayer = Replayer(
                dump_name=Path(path).name,
                kernel=None if kernel is None else find_kernel(kernel),
                op=find_op(op) if isinstance(op, str) else op,
                op_name=op if isinstance(op, str) else None,
                settings=list(settings or ()),
                device=device,
                tp=tp,
                most_elements=None if run_kernel or kernel is not None or device == "cuda" else INTERPRETER_ELEMENTS,
                shrink_to=shrink_to,
                state=state,
            )
            try:
                replayer.replay(edited(values, renames or {}, settings or {}, under))
            except BadInput as error:
                raise BadInput(f"{path}: {error}") from error
    except KeyboardInterrupt:
        if not (progress and INTERRUPTS.received):  # In a notebook or a test, it must go on upwards.
            raise
        interrupted = True
        state.notes.append(f"It was interrupted while {state.doing}.")
    run: RunInfo = {} if state.diagnosis is None else {"diagnosis": state.diagnosis, "sentence": state.sentence}
    run |= {"dump": str(path), "notes": state.notes, "evidence": [dataclasses.asdict(table) for table in state.tables]}
    return Report(
        state.ops, state.rows, run | describe_machine(device), round(time.monotonic() - start, 1), interrupted
    )
