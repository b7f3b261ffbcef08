"""The gate's cases that run the CUDA kernels, cut to a size that the emulator can take."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator
from unittest import mock

import torch

from compare import Case, Op
from compare.checks.function.trial import FunctionTrial
from compare.errors import CannotJudge
from compare.harness.device import require_dtype
from compare.ops.kda import KDA_CHUNK, KDA_PREFILL
from compare.row import Kind, Row
from tests.emulator import emulating, sources
from torch_impl import nvrtc
from torch_impl.kda.hopper import launch
from torch_impl.kda.paths import forcing
from torch_impl.kda.routes import FUSED_128, NARROW_SEGMENTS, RELAYS, SEGMENTED
from torch_impl.kda.scan_paths import CUDA_SCANS
from torch_impl.launch import card

from .isolation import Check, first_bad_row

# These cases are cut down too far to choose their path by their size.
FORCED = {
    "kimi-k3-T4096-bf16": CUDA_SCANS[0],
    "segments-ragged-bf16": NARROW_SEGMENTS,
    "long-pool": RELAYS[0],
    "long-steep-ragged-bf16": RELAYS[0],
    "long-given-48-heads-bf16": RELAYS[2],
    "long-packed-bf16": SEGMENTED,
    "segments-lasting-bf16": SEGMENTED,
    "segments-model-fp16": SEGMENTED,
}


def _cases() -> Iterator[tuple[Op, Case]]:
    """The gate's small cases that take the CUDA kernels. Some are cut down, or they would take minutes."""
    for op in (KDA_CHUNK, KDA_PREFILL):
        yield from ((op, case) for case in op.cases if case.name.startswith("tuned-") and not case.gpu_gib)
    for name in ("lasting-ragged-fp32", "lasting-batch-tf32", "K128-V96-fp32", "K136-V40-bf16"):
        yield KDA_CHUNK, KDA_CHUNK.case(name)
    for case in KDA_CHUNK.cases:
        if case.name in ("steep-ragged-bf16", "steep-ragged-fp16", "negative-eigenvalues-bf16"):
            yield KDA_CHUNK, dataclasses.replace(case, draw=dataclasses.replace(case.draw, T=40, H=1, lengths=None))
    long, pool = KDA_CHUNK.case("long-steep-ragged-bf16"), KDA_PREFILL.case("tuned-narrow-pool-bf16")
    cut = dataclasses.replace(long.draw, T=650, group=1, lengths=(608, 0, 33))
    yield KDA_PREFILL, dataclasses.replace(pool, name="long-pool")
    yield KDA_CHUNK, dataclasses.replace(long, draw=cut)
    given = KDA_CHUNK.case("long-given-48-heads-bf16")  # Its fp32 gate leaves room for fewer desks.
    yield KDA_CHUNK, dataclasses.replace(given, draw=dataclasses.replace(given.draw, T=200, H=1, B=1))
    for name, sizes in (
        ("kimi-k3-T4096-bf16", {"T": 400, "H": 1, "lengths": (330, 6, 64)}),
        ("K256-V128-ragged-bf16", {"T": 140, "group": 1, "lengths": (135, 0, 3)}),
        ("kimi-linear-T8192-bf16", {"T": 330, "H": 2}),
    ):
        case = KDA_CHUNK.case(name)
        yield KDA_CHUNK, dataclasses.replace(case, draw=dataclasses.replace(case.draw, **sizes))
    for op, name, sizes in (
        (KDA_CHUNK, "segments-ragged-bf16", {"T": 400, "group": 1, "lengths": (290, 0, 100)}),
        (KDA_PREFILL, "long-packed-bf16", {"T": 560, "lengths": (390, 20, 130)}),
        (KDA_CHUNK, "segments-lasting-bf16", {"T": 390, "H": 2}),
        (KDA_CHUNK, "segments-model-fp16", {"T": 270, "H": 1, "B": 2}),
    ):
        case = op.case(name)
        if op is KDA_PREFILL:
            draw = dataclasses.replace(case.draw, tokens=dataclasses.replace(case.draw.tokens, **sizes))
        else:
            draw = dataclasses.replace(case.draw, **sizes)
        yield op, dataclasses.replace(case, draw=draw, gradients=False)


def _failed_row(trial: FunctionTrial, backward: bool) -> Row | None:
    is_wide = trial.case.name.startswith("tuned-") and not trial.case.name.startswith("tuned-K32-V40")
    paths = [FUSED_128] if "configs" in trial.case.checks and is_wide else []
    if trial.case.name in FORCED:
        paths = [FORCED[trial.case.name]]
    # On a card this small, a program of grad_keys.cu takes several chunks, as it does at the cases' real sizes.
    with forcing(*paths), mock.patch.object(launch, "card", lambda device: card(device)._replace(multiprocessors=1)):
        run = trial.run(poison=True, backward=backward)
    if run.backward_failure:
        raise run.backward_failure
    if run.damage:
        return trial.row("memory", "", "fail", kind=Kind.BAD_MEMORY)
    for label, result in run.results.items():
        if trial.oracle.judge(label, result).status == "fail":
            return trial.row("gradients" if backward else "accuracy", label, "fail", kind=Kind.OVER_BUDGET)
    return None


@functools.cache
def checks_by_file(seed: int) -> dict[str, list[Check]]:
    """For each source file, the checks that run it. Every forward comes first, since those are quick."""
    torch.set_num_threads(1)  # Its threads would hang a forked process.
    if why := require_dtype("cpu", torch.bfloat16):
        raise CannotJudge(why)
    trials = [FunctionTrial(op, case, "cpu", seed) for op, case in _cases()]
    passes = [(trial, False) for trial in trials] + [(trial, True) for trial in trials if trial.call.gradients]
    checks, by_file = [], defaultdict(list)
    for trial, backward in passes:
        checks.append(functools.partial(_failed_row, trial, backward))
        # This run also computes the budgets, which a forked process could not.
        with emulating(), mock.patch.object(nvrtc, "launch", wraps=nvrtc.launch) as spy:
            if checks[-1]():
                raise CannotJudge(f"{trial.case.name} does not pass with no mutant planted")
        kernels = {call.args[0].kernel.source for call in spy.call_args_list}
        if backward:  # The forward has its own check.
            kernels = {path for path in kernels if path.stem not in ("forward", "relay")}
        for file in {path.name for kernel in kernels for path in sources(kernel)}:
            by_file[file].append(checks[-1])
    if row := first_bad_row(checks, ("", "")):
        raise CannotJudge(f"{row.case} does not pass in a forked process, with no mutant planted: {row.reason}")
    return dict(by_file)
