"""The process in which kernels run, so that a crash or a hang costs one case and not the run."""

import gc
import os
import signal
import threading
from collections.abc import Iterator
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from ..errors import CannotJudge
from ..result import Row


class Task(NamedTuple):
    spec: str  # the op, as the command line named it
    kernel: str | None
    op: str
    case: str
    seed: int
    gpu_gib: float = 0
    sanitize: bool = False
    mutant: Any = None  # If set, it names its own cases, and the one row is the first that fails.
    bench: str | None = None  # If set, the case is a benchmark's, and this names one of `bench.jobs.JOBS`.
    alarms: bool = False  # If set, the op's plain kernel is judged too.


def _end_with_parent() -> None:
    parent = parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)


def _rows(task: Task, op: Any, device: str) -> Iterator[Row]:
    from ..checks.runner import check_case
    from ..commands.alarms import rows_of_seed
    from ..commands.bench.jobs import JOBS
    from ..commands.mutate.plant import try_mutant
    from ..commands.sanitize import sanitize

    if task.mutant is not None:
        yield from filter(None, [try_mutant(task.mutant, task.seed)])
        return
    if task.bench is not None:
        benchmark = next(each for each in op.benchmarks if each.case.name == task.case)
        yield from JOBS[task.bench](op, benchmark, device, task.seed)
        return
    case = next(case for case in op.cases if case.name == task.case)
    yield from (rows_of_seed if task.alarms else check_case)(op, case, device, task.seed)
    if task.sanitize and not case.gpu_gib:  # It slows a kernel down too much for real sizes.
        yield sanitize(task.spec, task.kernel, task.op, task.case, task.seed, device)


def serve(connection: Connection, device: str, environment: dict[str, str]) -> None:
    """For each task, send "started", its rows, and then "done", or "spoiled" if this process can do no more."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.update(environment)
    import torch

    from ..harness.device import require_backends
    from ..ops.selection import find_op

    try:
        require_backends(device)
    except CannotJudge as error:
        connection.send(error)
        return
    while True:
        task: Task = connection.recv()
        op = find_op(task.spec, task.kernel)
        connection.send("started")
        for row in _rows(task, op, device):
            connection.send(row)
        if device == "cuda":
            try:
                gc.collect()
                torch.cuda.synchronize()  # After an illegal access, every later CUDA call fails.
                torch.cuda.empty_cache()
            except RuntimeError:
                connection.send("spoiled")
                return
        connection.send("done")
