"""Running cases with a fault planted, in a forked process. An emulated kernel may write anywhere in its process."""

import mmap
import os
import pickle
import resource
import signal
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

from compare.errors import causes, describe
from compare.harness import conditions
from compare.harness.processes import how_it_ended
from compare.row import Kind, Row, trouble_row
from tests import emulator

Check = Callable[[], Row | None]  # It runs one case, and returns a row if that fails.
_BAD_ACCESS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)  # SIGILL is the build's own trap.
# An endless loop of copies would otherwise take all memory. Each build of a kernel needs room for its threads' stacks.
_SPARE_BYTES = 2**33
_LONGEST_ROW = 2**20  # bytes


def _failure(kind: Kind, reason: str) -> Row:
    return Row("kda_chunk", "in the emulator", "process", "", "fail", reason, kind=kind)


def _first_bad_row(checks: Sequence[Check], seconds: int) -> Row | None:
    try:
        for check in checks:
            signal.alarm(seconds)
            if row := check():
                return row
    except Exception as error:
        *_, cause = causes(error)  # The judge wraps what a kernel raises.
        if isinstance(cause, emulator.BuildError):
            return _failure(Kind.RAISED, describe(cause))
        if isinstance(cause, emulator.Fault):  # A GPU would refuse the launch, or hang.
            return _failure(Kind.BROKEN_PROPERTY, str(cause))
        return trouble_row("kda_chunk", "in the emulator", "process", error)
    return None


def _prepare_child() -> None:
    conditions.observers.clear()  # They would write to the worker's connection.
    for number in (signal.SIGALRM, *_BAD_ACCESS):
        signal.signal(number, signal.SIG_DFL)
    room = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (room, room))


def first_bad_row(checks: Sequence[Check], edit: tuple[str, str], seconds: int = 120) -> Row | None:
    """Run the checks until one fails. `edit` is a text in the source, and the fault to put in its place.

    A crash counts as a failure only if it is a bad access inside a kernel, which a GPU would report too.
    """
    in_kernel, result, run = mmap.mmap(-1, 1), mmap.mmap(-1, _LONGEST_ROW), emulator.run

    def watched(*args: object) -> None:
        in_kernel[0] = 1
        run(*args)
        in_kernel[0] = 0

    with warnings.catch_warnings(action="ignore"):  # They are about the threads of JAX, which the child never calls.
        child = os.fork()
    if not child:
        try:
            _prepare_child()
            with emulator.emulating(edit), mock.patch.object(emulator, "run", watched):
                result.write(pickle.dumps(_first_bad_row(checks, seconds)))
            os._exit(0)
        finally:
            os._exit(1)

    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code == 0 and result[0]:
        return pickle.loads(result)
    if code == -signal.SIGALRM:
        return _failure(Kind.TIMED_OUT, f"a case gave no result within {seconds} s")
    if in_kernel[0] and -code in _BAD_ACCESS:
        return _failure(Kind.BAD_MEMORY, f"the kernel {how_it_ended(code)}")
    return _failure(Kind.CRASHED, f"the process {how_it_ended(code)}, outside the kernel")
