"""A process that does the slow imports once, and forks the workers or the ranks, which then start at once.

multiprocessing's own fork server would do, but a program has only one, whose environment is fixed, and which a forked
worker cannot use for its ranks.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn
from unittest import mock

import psutil

from . import processes

# Tracing and compiling make millions of objects, and Python's default would look through them far too often.
_OBJECTS_PER_COLLECTION = 50_000
_EXIT_SECONDS = 5  # how long a child that has stopped answering gets to end by itself


class ForkServerGone(RuntimeError):
    def __init__(self) -> None:
        super().__init__("the process that starts the workers has died")


class _Surroundings(NamedTuple):
    """What a child takes over from the process that asked for it, and not from the server."""

    environment: dict[str, str]
    import_path: list[str]
    folder: str


def _as_whole_process(function: Callable[..., None], *args: object) -> NoReturn:
    """Run the function in a fork, which must never return into the code that forked it."""
    try:
        function(*args)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _child(handle: int, surroundings: _Surroundings, target: Callable[..., None], *args: object) -> None:
    os.setsid()  # Ctrl-C is the judge's to handle, and what a kernel starts can be stopped as one group.
    os.environ.update(surroundings.environment)
    sys.path[:] = surroundings.import_path
    os.chdir(surroundings.folder)
    target(Connection(handle), *args)


def _serve(connection: Connection) -> NoReturn:
    """Each order is a child to start, or the pid of a child to reap."""
    with contextlib.suppress(EOFError, ConnectionError):
        connection.send(True)  # It is ready.
        while True:
            if isinstance(order := connection.recv(), int):
                connection.send(os.waitstatus_to_exitcode(os.waitpid(order, 0)[1]))
                continue
            handle = reduction.recv_handle(connection)
            if not (pid := os.fork()):
                connection.close()
                _as_whole_process(_child, handle, *order)
            os.close(handle)
            connection.send(pid)
    os._exit(0)


def _import_and_serve(connection: Connection, environment: Mapping[str, str], modules: Sequence[str]) -> None:
    os.setsid()
    multiprocessing.current_process().daemon = False  # A kernel may start processes.
    # Under "spawn", each lock that a library makes in a worker would be reported as leaked when the run ends.
    multiprocessing.set_start_method(None, force=True)
    os.environ.update(environment)
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    # No fork can use CUDA once an import has started it, as torch does by default to see if there is a GPU.
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        for module in modules:
            with contextlib.suppress(Exception):  # The child that needs it will report that.
                importlib.import_module(module)
    gc.freeze()
    _serve(connection)


class ForkServer:
    """The handle of such a process. Make one with `importing` or `copy_of_this_process`, and close it."""

    def __init__(self, connection: Connection, pid: int) -> None:
        self._connection, self._pid, self._ready = connection, pid, False

    @classmethod
    def importing(cls, modules: Sequence[str], environment: Mapping[str, str]) -> "ForkServer":
        """Start a fresh interpreter, which sets these variables and then imports these modules."""
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_import_and_serve, args=(theirs, environment, modules), daemon=True)
        with mock.patch.object(sys, "path", processes.path_to_this_package()), theirs:
            process.start()
        assert process.pid is not None
        return cls(ours, process.pid)

    @classmethod
    def copy_of_this_process(cls) -> "ForkServer":
        """Fork this process. Call it before this process has started a thread, CUDA or JAX."""
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            if not (pid := os.fork()):
                ours.close()
                _as_whole_process(_serve, theirs)
        return cls(ours, pid)

    def close(self) -> None:
        processes.kill(self._pid)
        self._connection.close()

    def is_ready(self, seconds: float | None) -> bool:
        """Whether it has done its imports, after waiting that long at most."""
        if not self._ready and self._connection.poll(seconds):
            with self._talking() as connection:
                self._ready = connection.recv()
        return self._ready

    def fork(self, handle: int, *order: object) -> int:
        """Start a child that gets this end of a pipe. Returns its pid."""
        self.is_ready(None)
        with self._talking() as connection:
            connection.send(order)
            reduction.send_handle(connection, handle, self._pid)
            return connection.recv()

    def reap(self, pid: int) -> int:
        """Wait for a child to end. Returns its exit code."""
        with self._talking() as connection:
            connection.send(pid)
            return connection.recv()

    @contextlib.contextmanager
    def _talking(self) -> Iterator[Connection]:
        try:
            yield self._connection
        except (EOFError, OSError) as error:
            # The frames of `send` hold a view of a BytesIO. Python 3.12.1 crashes if it collects that in a cycle.
            traceback.clear_frames(error.__traceback__)
            raise ForkServerGone from error


class Child:
    """A process that runs `target(connection, *args)`, in this one's folder and with its import path."""

    def __init__(self, fork_server: ForkServer, target: Callable[..., None], *args: object) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            surroundings = _Surroundings(dict(os.environ), processes.path_to_this_package(), os.getcwd())
            self._process = psutil.Process(fork_server.fork(theirs.fileno(), surroundings, target, *args))
        self._fork_server = fork_server
        self._code: int | None = None

    def is_alive(self) -> bool:
        try:
            return self._process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def kill(self) -> None:
        """Stop it, and all that it has started. This does not wait."""
        if self._code is None:
            processes.kill(self._process.pid)
        self.connection.close()

    def close(self) -> int:
        """Kill it, and wait until its GPU memory is back. Returns its exit code."""
        self.kill()
        if self._code is None:
            self._code = -signal.SIGKILL
            with contextlib.suppress(ForkServerGone):
                self._code = self._fork_server.reap(self._process.pid)
        return self._code

    def last_code(self) -> int:
        """Close a child that has stopped answering. Returns its exit code, or 0 if it would not end by itself."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.is_alive():
            if time.monotonic() > deadline:
                self.close()
                return 0
            time.sleep(0.01)
        return self.close()
