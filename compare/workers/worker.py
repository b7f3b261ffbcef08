"""The process in which kernels run."""

import contextlib
import enum
import faulthandler
import threading
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from pathlib import Path

from ..errors import BadInput, CannotJudge
from ..harness.device import is_usable, require_backends
from ..harness.environment import worker_environment
from ..harness.fork_server import ForkServer
from ..harness.processes import end_own_group
from ..row import Kind, Row, trouble_row
from . import memory
from .task import Task

_PRELOADED = ["torch._dynamo", "torch.distributed.tensor", "compare.checks.runner", "compare.ops.registry"]
_PRELOADED_FOR_GPU = ["compare.harness.patches.compiling", "cuda.bindings.driver"]
_MOST_MAPPINGS = 2**15  # half of what Linux allows a process


class WorkerEvent(enum.Enum):
    """What a worker sends, beside rows and the exceptions that end the whole run."""

    STARTED = enum.auto()
    IN_KERNEL = enum.auto()
    IN_JUDGE = enum.auto()
    ON_RANKS = enum.auto()  # They keep their own time.
    DONE = enum.auto()
    NEEDS_RESTART = enum.auto()  # done, and this process can do no more


def _end_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        end_own_group()


def _is_worn_out() -> bool:
    """Whether memory mappings are running out. Each compiled reference keeps hundreds, and XLA crashes without."""
    return Path("/proc/self/maps").read_bytes().count(b"\n") > _MOST_MAPPINGS


def _can_go_on(device: str, rows: list[Row]) -> bool:
    """Whether it can take another task. If memory ran out as the driver grew the stack, a CUDA graph may fault."""
    if any(row.kind is Kind.OUT_OF_ROOM for row in rows) or not is_usable(device):
        return False
    if device == "cuda":
        if memory.has_a_large_stack():
            return False
        memory.give_back()
    return not _is_worn_out()


def fork_server_for(device: str) -> ForkServer:
    """Start the workers' fork server, which imports while its caller goes on. Close it."""
    for_the_device = _PRELOADED_FOR_GPU if device == "cuda" else ()
    return ForkServer.importing([*_PRELOADED, *for_the_device], worker_environment(device))


def serve(connection: Connection, device: str, room_gib: float) -> None:
    """Take tasks until the judge is gone. `room_gib` is the GPU memory that the large cases share."""
    from ..budget.disk_cache import check_entries_of_jax  # These import JAX and triton, which the judge may not yet.
    from ..harness import conditions
    from ..harness.ranks.process import Rank

    faulthandler.enable()  # A crash then says where it was.
    check_entries_of_jax()
    Rank.fork_server = ForkServer.copy_of_this_process()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    events = {True: WorkerEvent.IN_KERNEL, False: WorkerEvent.IN_JUDGE, None: WorkerEvent.ON_RANKS}
    conditions.observers.append(lambda inside: connection.send(events[inside]))
    with contextlib.suppress(EOFError, ConnectionError):  # The judge was killed.
        _take_tasks(connection, device, room_gib)
    end_own_group()


def _take_tasks(connection: Connection, device: str, room_gib: float) -> None:
    while True:
        task: Task = connection.recv()
        rows: list[Row] = []
        try:
            require_backends(device)
            if device == "cuda":
                memory.limit(room_gib if task.gpu_gib else None)
            loaded = task.load()
            connection.send(WorkerEvent.STARTED)
            for row in task.rows(loaded):
                rows.append(row)
                connection.send(row)
        except (BadInput, CannotJudge) as error:
            connection.send(error)
        except Exception as error:
            rows.append(trouble_row(task.op, task.case, "process", error))
            connection.send(rows[-1])
        connection.send(WorkerEvent.DONE if _can_go_on(device, rows) else WorkerEvent.NEEDS_RESTART)
