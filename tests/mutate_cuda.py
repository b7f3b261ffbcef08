"""Plant single faults in the CUDA kernels, and list those that the gate's own cases miss.

`python tests/mutate_cuda.py SAMPLE SEED [I/N]`, with the checkout on PYTHONPATH. I/N takes every Nth mutant.
It exits with 1 if a survivor has no reason in emulator/survivors.json.
"""

import dataclasses
import json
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

from compare.harness.device import choose_device, require_dtype, worker_environment

os.environ.update(worker_environment(choose_device("cpu")))

from emulator import HERE, BuildError, emulating

from compare.checks.function.trial import FunctionTrial as Trial
from compare.ops import OPS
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
    file: str
    line: int
    edit: tuple[str, str]  # the file up to the end of the line, before and after

    @property
    def text(self):
        return self.edit[1].rsplit("\n", 1)[-1].split("//")[0].strip()


def mutants():
    for path in sorted(launch.FOLDER.glob("*.cu*")):
        lines = [] if path.name == "ptx.cuh" else path.read_text().split("\n")
        for number, line in enumerate(lines):
            code = "" if line.startswith(("#", "static_assert")) else line.split("//")[0]
            for pattern, new in RULES:
                for match in re.finditer(pattern, code):
                    changed = line[: match.start()] + new + line[match.end() :]
                    edit = tuple("\n".join([*lines[:number], x]) for x in (line, changed))
                    yield Mutant(path.name, number + 1, edit)


def fails(trial):
    run = trial.run(poison=True)
    if run.backward_failure:
        raise run.backward_failure
    return bool(run.damage) or any(trial.oracle.judge(name, x).status == "fail" for name, x in run.results.items())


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


def cases(op):
    """The gate's small cases that take the CUDA kernels. Its steep one is cut down, or it would take minutes."""
    steep = next(case for case in op.cases if case.name == "steep-ragged-bf16")
    short = dataclasses.replace(steep, draw=dataclasses.replace(steep.draw, T=40, H=1, lengths=None))
    return [*(case for case in op.cases if case.name.startswith("tuned-") and not case.gpu_gib), short]


def main(sample, seed, shard="1/1"):
    torch.set_num_threads(1)  # Its threads would hang a forked process.
    warnings.filterwarnings("ignore", r"os\.fork")  # That is about JAX, which no child calls.
    op, (index, count) = OPS["kda_chunk"], map(int, shard.split("/"))
    trials = [Trial(op, case, "cpu", int(seed)) for case in cases(op)]
    assert not require_dtype("cpu", torch.bfloat16)
    with emulating():  # This also computes the budgets, which a forked process could not.
        assert not any(map(fails, trials)), "a case fails with no mutant planted"
    assert outcome(trials, ("", "")) == SURVIVED, "a case fails in a process of its own"
    found, counts, reasons = list(mutants()), Counter(), json.loads((HERE / "survivors.json").read_text())
    for mutant in random.Random(int(seed)).sample(found, int(sample))[index - 1 :: count]:
        if (result := outcome(trials, mutant.edit)) == SURVIVED:
            result = reasons.get(mutant.text, result)
        counts[result.split(":")[0]] += 1
        print(f"{mutant.file}:{mutant.line}: {mutant.text}  {result}", flush=True)
    print(f"{dict(counts)}, of {len(found)} mutants in all")
    return SURVIVED in counts


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
