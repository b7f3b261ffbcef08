"""Plant single faults in the CUDA kernels, and list those that the gate's own cases miss.

`python tests/mutate_cuda.py SAMPLE SEED [I/N]`, with the checkout on PYTHONPATH. I/N takes every Nth mutant.
It exits with 1 if a survivor has no reason in emulator/survivors.json. A mutant that times out, or under which the
judge itself breaks, is counted on its own, and never as caught.
"""

import dataclasses
import functools
import json
import os
import random
import sys
import warnings
from collections import Counter
from unittest import mock

import torch

from compare.harness.device import choose_device, require_dtype
from compare.harness.environment import worker_environment

os.environ.update(worker_environment(choose_device("cpu")))

from emulator import HERE, emulating, sources
from emulator.mutants import SURVIVED, mutants, outcome

from compare.checks.function.trial import FunctionTrial
from compare.ops.kda import KDA_CHUNK, KDA_PREFILL
from torch_impl import nvrtc
from torch_impl.kda.paths import forcing
from torch_impl.kda.routes import FUSED_128, RELAYS

# These cases are cut down too far to choose a cluster by their size.
RELAYED = {"long-pool": RELAYS[0], "long-steep-ragged-bf16": RELAYS[0], "long-given-48-heads-bf16": RELAYS[2]}


def fails(trial, backward):
    paths = [FUSED_128] if "configs" in trial.case.checks else []
    if trial.case.name in RELAYED:
        paths = [RELAYED[trial.case.name]]
    with forcing(*paths):
        run = trial.run(poison=True, backward=backward)
    if run.backward_failure:
        raise run.backward_failure
    return bool(run.damage) or any(trial.oracle.judge(name, x).status == "fail" for name, x in run.results.items())


def cases():
    """The gate's small cases that take the CUDA kernels. Some are cut down, or they would take minutes."""
    for op in (KDA_CHUNK, KDA_PREFILL):
        yield from ((op, case) for case in op.cases if case.name.startswith("tuned-") and not case.gpu_gib)
    for case in KDA_CHUNK.cases:
        if case.name in ("steep-ragged-bf16", "steep-ragged-fp16", "negative-eigenvalues-bf16"):
            yield KDA_CHUNK, dataclasses.replace(case, draw=dataclasses.replace(case.draw, T=40, H=1, lengths=None))
    long, pool = KDA_CHUNK.case("long-steep-ragged-bf16"), KDA_PREFILL.case("tuned-narrow-pool-bf16")
    cut = dataclasses.replace(long.draw, T=650, group=1, lengths=(608, 0, 33))
    yield KDA_PREFILL, dataclasses.replace(pool, name="long-pool")
    yield KDA_CHUNK, dataclasses.replace(long, draw=cut)
    given = KDA_CHUNK.case("long-given-48-heads-bf16")  # Its fp32 gate leaves room for fewer desks.
    yield KDA_CHUNK, dataclasses.replace(given, draw=dataclasses.replace(given.draw, T=200, H=1, B=1))


def checks(seed):
    """(a check, the files that it runs): every forward alone first, since those are quick."""
    trials = [FunctionTrial(op, case, "cpu", seed) for op, case in cases()]
    for backward, trial in [(False, x) for x in trials] + [(True, x) for x in trials if x.call.gradients]:
        # This also computes the budgets, which a forked process could not.
        with emulating(), mock.patch.object(nvrtc, "launch", wraps=nvrtc.launch) as spy:
            assert not fails(trial, backward), f"{trial.case.name} fails with no mutant planted"
        kernels = [call.args[0].kernel.source for call in spy.call_args_list][backward:]
        yield functools.partial(fails, trial, backward), {path.name for x in kernels for path in sources(x)}


def main(sample, seed, shard="1/1"):
    torch.set_num_threads(1)  # Its threads would hang a forked process.
    warnings.filterwarnings("ignore", r"os\.fork")  # That is about JAX, which no child calls.
    assert not require_dtype("cpu", torch.bfloat16)
    (index, count), known = map(int, shard.split("/")), list(checks(int(seed)))
    assert outcome([check for check, _ in known], ("", "")) == SURVIVED, "a case fails in a process of its own"
    found, counts, reasons = list(mutants()), Counter(), json.loads((HERE / "survivors.json").read_text())
    for mutant in random.Random(int(seed)).sample(found, int(sample))[index - 1 :: count]:
        result = outcome([check for check, files in known if mutant.file in files], mutant.edit)
        if result == SURVIVED:
            result = reasons.get(mutant.name, result)
        counts[result.split(":")[0]] += 1
        print(f"line {mutant.line} of {mutant.name}  {result}", flush=True)
    print(f"{dict(counts)}, of {len(found)} mutants in all")
    return SURVIVED in counts


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
