"""Single faults for the CUDA kernels, and what became of one."""

import mmap
import os
import re
import resource
import signal
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import emulator
from torch_impl.kda.hopper import launch

OPERAND = r"[\w.]+(?:\[\w+\])*(?![\w.(\[])"
RULES = [
    (r" \+ ", " - "),
    (r" - ", " + "),
    (r" \+= ", " -= "),
    (r" -= ", " += "),
    (r" < ", " <= "),
    (r" <= ", " < "),
    (r" > ", " >= "),
    (r" >= ", " > "),
    (r" == ", " != "),
    (r" != ", " == "),
    (rf" [*+-] {OPERAND}", ""),
    (r"sync_block\(\);", "sync_warp();"),
    (r"finish_copies<\d>", "finish_copies<9>"),
    (r"wait_for\(.*\);", ";"),
]
# A child exits with the index of one of these, plus _FIRST_STATUS.
OUTCOMES = CAUGHT, SURVIVED, INVALID, TIMED_OUT, JUDGE_BROKE = (
    "caught",
    "survived",
    "invalid",
    "timed out",
    "judge broke",
)
_FIRST_STATUS = 40
_BAD_ACCESS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)  # SIGILL is the build's own trap.


class Mutant(NamedTuple):
    file: str
    line: int
    edit: tuple[str, str]  # the file up to the end of the line, before and after
    name: str  # No other mutant has it, and it outlives changes to other lines.


def _changes(path):
    lines = path.read_text().split("\n")
    for number, line in enumerate(lines):
        code = "" if line.startswith(("#", "static_assert")) else line.split("//")[0]
        matches = ((match, new) for pattern, new in RULES for match in re.finditer(pattern, code))
        for changed in dict.fromkeys(line[: match.start()] + new + line[match.end() :] for match, new in matches):
            edit = tuple("\n".join([*lines[:number], x]) for x in (line, changed))
            yield Mutant(path.name, number + 1, edit, f"{path.name}: {changed.split('//')[0].strip()}")


def mutants(folder=launch.FOLDER):
    found = [x for path in sorted(folder.glob("*.cu*")) if path.name != "ptx.cuh" for x in _changes(path)]
    twins, seen = Counter(x.name for x in found), Counter()
    for x in found:
        seen[x.name] += 1
        yield x if twins[x.name] == 1 else x._replace(name=f"{x.name} ({seen[x.name]} of {twins[x.name]})")


def _verdict(checks, seconds):
    try:
        for fails in checks:
            signal.alarm(seconds)
            if fails():
                return CAUGHT
    except Exception as error:
        cause = error.__cause__ or error  # The judge wraps what a kernel raises.
        return {emulator.BuildError: INVALID, emulator.Fault: CAUGHT}.get(type(cause), JUDGE_BROKE)
    return SURVIVED


def outcome(checks, edit, seconds=120):
    """Run each check, which returns whether the kernels fail it, in a forked process with the fault planted.

    A crash counts as caught only if it is a bad access inside a kernel, which a GPU would report too.
    """
    in_kernel, run = mmap.mmap(-1, 1), emulator.run
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status - _FIRST_STATUS in range(len(OUTCOMES)):
            return OUTCOMES[status - _FIRST_STATUS]
        if status == -signal.SIGALRM:
            return TIMED_OUT
        return CAUGHT if in_kernel[0] and -status in _BAD_ACCESS else JUDGE_BROKE

    def watched(*args):
        in_kernel[0] = 1
        run(*args)
        in_kernel[0] = 0

    try:
        for number in (signal.SIGALRM, *_BAD_ACCESS):
            signal.signal(number, signal.SIG_DFL)
        room = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**31
        resource.setrlimit(resource.RLIMIT_AS, (room, room))  # An endless loop of copies would take all memory.
        with emulator.emulating(edit), mock.patch.object(emulator, "run", watched):
            os._exit(_FIRST_STATUS + OUTCOMES.index(_verdict(checks, seconds)))
    finally:
        os._exit(1)
