"""Starting the processes that run kernels, and leaving none behind."""

import contextlib
import os
import signal
import sys
from multiprocessing.process import BaseProcess
from pathlib import Path
from unittest import mock

import psutil

MOST_RANKS = 64  # on one machine


def path_to_this_package() -> list[str]:
    """The import path, with any folder of the user's that has a `compare` of its own moved to the end."""
    ours = Path(__file__).resolve().parents[1]

    def shadows(folder: Path) -> bool:
        return folder != ours.parent and any((folder / f"{ours.name}{x}").exists() for x in (".py", "/__init__.py"))

    return sorted(sys.path, key=lambda folder: shadows(Path(folder).resolve()))


def start(process: BaseProcess) -> None:
    with mock.patch.object(sys, "path", path_to_this_package()):
        process.start()


def kill_descendants(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


def kill(process: BaseProcess) -> None:
    """A process that leads its own group, and all that it has started."""
    assert process.pid is not None
    kill_descendants(process.pid)
    with contextlib.suppress(ProcessLookupError):  # Its group also has those whose parent is gone.
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def end_own_group() -> None:
    kill_descendants(os.getpid())
    os.killpg(0, signal.SIGKILL)


def how_it_ended(code: int) -> str:
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    return how + ", as Linux does when memory runs out" * (code == -signal.SIGKILL)
