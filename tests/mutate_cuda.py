"""Plant single faults in the CUDA kernels, and list those that the gate's own cases miss.

`python tests/mutate_cuda.py SAMPLE SEED [I/N]`, with the checkout on PYTHONPATH. I/N takes every Nth mutant.
"""

import os
import random
import re
import resource
import signal
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

from compare.machine import choose_device, require_dtype, worker_environment

os.environ.update(worker_environment(choose_device("cpu")))

from emulator import BuildError, emulating

from compare.ops import OPS
from compare.trial import Trial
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
]
CAUGHT, SURVIVED, INVALID = "caught", "survived", "invalid"


class Mutant(NamedTuple):
    where: str
    edit: tuple[str, str]  # the file up to the end of the line, before and after

    def __str__(self):
        return f"{self.where}: " + "  ->  ".join(text.rsplit("\n", 1)[-1].strip() for text in self.edit)


def mutants():
    for path in sorted(launch.FOLDER.glob("*.cu*")):
        lines = [] if path.name == "ptx.cuh" else path.read_text().split("\n")
        for number, line in enumerate(lines):
            code = "" if line.startswith(("#", "static_assert")) else line.split("//")[0]
            for pattern, new in RULES:
                for match in re.finditer(pattern, code):
                    changed = line[: match.start()] + new + line[match.end() :]
                    edit = tuple("\n".join([*lines[:number], x]) for x in (line, changed))
                    yield Mutant(f"{path.name}:{number + 1}", edit)


def fails(trial):
    run = trial.run(poison=True)
    if run.backward_failure:
        raise run.backward_failure
    return bool(run.damage) or any(trial.judge(name, x).status == "fail" for name, x in run.results.items())


def outcome(trials, edit):
    """In a process of its own, where a crash or a hang counts as caught."""
    if child := os.fork():
        return {0: SURVIVED, 2: INVALID}.get(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), CAUGHT)
    signal.alarm(120)
    room = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**31
    resource.setrlimit(resource.RLIMIT_AS, (room, room))  # An endless loop of copies would take all memory.
    try:
        with emulating(edit):
            os._exit(any(map(fails, trials)))
    except Exception as error:
        os._exit(2 if isinstance(error.__cause__, BuildError) else 1)


def main(sample, seed, shard="1/1"):
    torch.set_num_threads(1)  # Its threads would hang a forked process.
    warnings.filterwarnings("ignore", r"os\.fork")  # That is about JAX, which no child calls.
    op, (index, count) = OPS["kda_chunk"], map(int, shard.split("/"))
    trials = [
        Trial(op, case, "cpu", int(seed)) for case in op.cases if case.name.startswith("tuned-") and not case.gpu_gib
    ]
    assert not require_dtype("cpu", trials[0].case.dtype)
    with emulating():  # This also computes the budgets, which a forked process could not.
        assert not any(map(fails, trials)), "a case fails with no mutant planted"
    assert outcome(trials, ("", "")) == SURVIVED, "a case fails in a process of its own"
    found, counts = list(mutants()), Counter()
    for mutant in random.Random(int(seed)).sample(found, int(sample))[index - 1 :: count]:
        counts[result := outcome(trials, mutant.edit)] += 1
        print(result, mutant, flush=True)
    print(f"{dict(counts)}, of {len(found)} mutants in all")


if __name__ == "__main__":
    main(*sys.argv[1:])
