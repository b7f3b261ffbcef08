"""The process in which kernels run."""

import enum
import gc
import os
import threading
from multiprocessing import parent_process
from multiprocessing.connection import Connection

from ..errors import BadInput, CannotJudge
from ..harness.processes import end_own_group
from ..row import trouble_row
from .task import Task

_KEPT_BYTES = 2**27  # Collecting takes longer than a small case does.


class Says(enum.Enum):
    """What a worker sends, beside rows and the exceptions that end the whole run."""

    STARTED = enum.auto()
    IN_KERNEL = enum.auto()
    IN_JUDGE = enum.auto()
    ON_RANKS = enum.auto()  # They keep their own time.
    DONE = enum.auto()
    SPOILED = enum.auto()  # done, and this process can do no more


def _end_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        end_own_group()


def _free_memory(device: str) -> None:
    import torch

    if device == "cuda" and torch.cuda.memory_reserved() > _KEPT_BYTES:
        gc.collect()
        torch.cuda.empty_cache()


def serve(connection: Connection, device: str, environment: dict[str, str]) -> None:
    os.setsid()  # Ctrl-C is the parent's to handle, and what a kernel starts can be stopped as one group.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.update(environment)
    from ..harness import conditions
    from ..harness.device import is_usable, require_backends

    says = {True: Says.IN_KERNEL, False: Says.IN_JUDGE, None: Says.ON_RANKS}
    conditions.observers.append(lambda inside: connection.send(says[inside]))
    while True:
        task: Task = connection.recv()
        try:
            require_backends(device)
            loaded = task.load()
            connection.send(Says.STARTED)
            for row in task.rows(loaded):
                connection.send(row)
        except (BadInput, CannotJudge) as error:
            connection.send(error)
        except Exception as error:
            connection.send(trouble_row(task.op, task.case, "process", error))
        if usable := is_usable(device):
            _free_memory(device)
        connection.send(Says.DONE if usable else Says.SPOILED)
