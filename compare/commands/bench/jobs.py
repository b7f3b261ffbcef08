"""In a worker: time one benchmark, or verify it. Every figure goes back as an "info" row.

Such a row's `tensor` is OURS or a peer's name, its `stage` the pass, and its `reason` a peer's setting.
"""

import contextlib
import dataclasses
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import triton

from ...checks.runner import exam_for, examine
from ...checks.trial import Exam, Trial
from ...declare import BaseOp, Benchmark, OptimizerOp, Peer
from ...declare.hooks import WARM_UP_LENGTHS
from ...errors import describe
from ...harness.conditions import calling_kernel
from ...harness.failure import KernelFailure
from ...row import Kind, Row
from . import clock
from .tables import (
    FIRST_CALL,
    FLOOR,
    HOST,
    KNOWN_LENGTH,
    LATE_COMPILES,
    MEMORY,
    NEW_LENGTH,
    OURS,
    PEER_GATE,
    SLOWEST_LENGTH,
    TIME,
)

Kernel = Callable[..., Any]
# Calls of the usual length before each timed call of another. Drawing inputs leaves the host's caches cold for several
# calls, which would count as a cost of the new length.
_CALLS_BEFORE = 10


def _settings(peer: Peer, trial: Trial) -> Mapping[str, Kernel] | str:
    """Return the peer's kernels, or why it is absent."""
    try:
        return peer.settings(trial.inputs)
    except ImportError as error:
        return f"absent: {describe(error)}"


def _measured(exam: Exam, who: str, kernels: Mapping[str, Kernel]) -> Iterator[Row]:
    for each in exam.passes():
        for setting, kernel in kernels.items():
            with calling_kernel(exam.trial):
                once = each.prepare(kernel)
                figures = {TIME: (clock.wall_ms if each.by_wall_clock else clock.device_ms)(once)}
                figures[MEMORY] = clock.peak_mib(once)
                if not each.by_wall_clock:
                    figures[HOST] = clock.host_ms(once)
            for check, value in figures.items():
                yield exam.trial.row(check, who, "info", stage=each.name, reason=setting, value=value)


def matmul_dtype(op: BaseOp, trial: Trial) -> torch.dtype:
    """Return the dtype whose rate sets the floor. An optimizer may multiply in another than its parameters have."""
    if isinstance(op, OptimizerOp):
        return op.rule.matmul_dtype_for({**op.rule.defaults, **trial.inputs["options"]}, trial.inputs["params"][0])
    return trial.case.dtype


def timings(op: BaseOp, benchmark: Benchmark, device: str, seed: int) -> Iterator[Row]:
    exam = exam_for(op, benchmark.case, device, seed)
    trial = exam.trial
    bandwidth, rate = clock.bytes_per_ms(), clock.flops_per_ms(matmul_dtype(op, trial), trial.case.tf32)
    ceilings = f"{bandwidth / 1e9:.2f} TB/s, {rate / 1e9:.0f} TFLOP/s"
    for each in exam.passes():
        flops, size = benchmark.work(trial.inputs, each.backward)
        yield trial.row(FLOOR, "", "info", stage=each.name, reason=ceilings, value=max(flops / rate, size / bandwidth))
    try:
        yield from _measured(exam, OURS, {"": op.kernel})
    except KernelFailure as failure:
        yield trial.failure_row(TIME, failure)
    for peer in benchmark.peers:
        kernels = _settings(peer, trial)
        try:
            if isinstance(kernels, str):
                yield trial.row(TIME, peer.name, "info", kind=Kind.UNAVAILABLE, reason=kernels)
            else:
                yield from _measured(exam, peer.name, kernels)
        except KernelFailure as failure:
            yield trial.row(TIME, peer.name, "info", kind=Kind.RAISED, reason=str(failure))


@contextlib.contextmanager
def _empty_triton_cache() -> Iterator[None]:
    with triton.knobs.cache.scope(), tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
        yield


def first_call(op: BaseOp, benchmark: Benchmark, device: str, seed: int) -> Iterator[Row]:
    """Time a call that must compile. No Triton kernel may have run in this process yet."""
    exam = exam_for(op, benchmark.case, device, seed)
    last = exam.passes()[-1]
    try:
        with _empty_triton_cache(), calling_kernel(exam.trial):
            ms = clock.wall_ms_once(last.prepare(op.kernel))
        yield exam.trial.row(FIRST_CALL, OURS, "info", stage=last.name, value=ms)
    except KernelFailure as failure:
        yield exam.trial.failure_row(FIRST_CALL, failure)


def new_lengths(op: BaseOp, benchmark: Benchmark, device: str, seed: int) -> Iterator[Row]:
    """Time each of the other lengths when it is new, and again. No Triton kernel may have run in this process yet."""
    exam = exam_for(op, benchmark.case, device, seed)
    new, known, cached = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list), []
    try:
        with _empty_triton_cache():
            usual = [each.prepare(op.kernel) for each in exam.passes()]
            for draw in benchmark.other_lengths:
                other = exam_for(op, dataclasses.replace(benchmark.case, draw=draw), device, seed)
                for before, each in zip(usual, other.passes(), strict=True):
                    call = each.prepare(op.kernel)
                    with calling_kernel(other.trial):
                        for times in (new, known):
                            for _ in range(_CALLS_BEFORE):
                                before()
                            times[each.name].append(clock.wall_ms_once(call))
                cached.append(len(os.listdir(triton.knobs.cache.dir)))
    except KernelFailure as failure:
        yield exam.trial.failure_row(NEW_LENGTH, failure)
        return
    for name in new:
        figures = {
            NEW_LENGTH: statistics.median(new[name][WARM_UP_LENGTHS:]),
            KNOWN_LENGTH: statistics.median(known[name][WARM_UP_LENGTHS:]),
            SLOWEST_LENGTH: max(new[name][WARM_UP_LENGTHS:]),
            LATE_COMPILES: cached[-1] - cached[WARM_UP_LENGTHS - 1],
        }
        for check, value in figures.items():
            yield exam.trial.row(check, OURS, "info", stage=name, value=value)


def _faults(exam: Exam, op: BaseOp, peer: Peer) -> list[str]:
    """Name what the kernel of `op` gets wrong. Unless the peer has a case of its own, it gets our kernel's budgets."""
    trial = exam.trial
    if peer.case is None:
        trial.restart(op)
    rows = examine(exam if peer.case is None else exam_for(op, peer.case, trial.device, trial.seed))
    return [row.tensor or row.reason for row in rows if row.status not in ("pass", "info")]


def verification(op: BaseOp, benchmark: Benchmark, device: str, seed: int) -> Iterator[Row]:
    case = benchmark.verified_on or benchmark.case
    exam = exam_for(op, dataclasses.replace(case, name=benchmark.case.name, checks=()), device, seed)
    yield from examine(exam)
    for peer in benchmark.peers:
        if not peer.same_maths:
            yield exam.trial.row(PEER_GATE, peer.name, "info", reason="other maths")
        elif not isinstance(kernels := _settings(peer, exam.trial), str):
            faults = [name for kernel in kernels.values() for name in _faults(exam, op.with_kernel(kernel), peer)]
            verdict = f"fails {', '.join(dict.fromkeys(faults))}" if faults else "passes"
            yield exam.trial.row(PEER_GATE, peer.name, "info", reason=verdict)


JOBS = {"time": timings, "first call": first_call, "new lengths": new_lengths, "verify": verification}
