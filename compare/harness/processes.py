"""Helpers for the processes that run kernels, so that they find this package and none is left behind."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil

MOST_RANKS = 64  # on one machine


def path_to_this_package() -> list[str]:
    """The import path, with any folder of the user's that has a `compare` of its own moved to the end."""
    ours = Path(__file__).resolve().parents[1]

    def shadows(folder: Path) -> bool:
        return folder != ours.parent and any((folder / f"{ours.name}{x}").exists() for x in (".py", "/__init__.py"))

    return sorted(sys.path, key=lambda folder: shadows(Path(folder).resolve()))


def kill_descendants(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


def kill(pid: int) -> None:
    """Kill a process that leads its own group, and all that it has started."""
    kill_descendants(pid)
    for send in (os.killpg, os.kill):  # Its group also has those whose parent is gone.
        with contextlib.suppress(ProcessLookupError):
            send(pid, signal.SIGKILL)


def end_own_group() -> None:
    """Kill this process, and all that it has started."""
    kill_descendants(os.getpid())
    os.killpg(0, signal.SIGKILL)


def how_it_ended(code: int) -> str:
    """What a process with this exit code did, as the rest of a sentence about it."""
    if code >= 0:
        return f"exited with status {code}"
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL, as Linux does when memory runs out"
    return f"was killed by {signal.Signals(-code).name}"
