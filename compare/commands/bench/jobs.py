"""In a worker: time one benchmark, or verify it. Every figure goes back as an "info" row.

Such a row's `tensor` is OURS or a peer's name, its `stage` the pass, and its `reason` a peer's setting.
"""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ...budget.oracle import by_name, call
from ...checks.runner import check_trial
from ...checks.trial import KernelFailure, Trial
from ...errors import describe
from ...op import Benchmark, Op, Peer
from ...result import Row
from . import clock
from .tables import FIRST_CALL, FLOOR, HOST, MEMORY, OURS, PEER_GATE, TIME

Kernel = Callable[..., Any]


def _passes(trial: Trial) -> dict[str, bool]:
    """Each pass by name, and whether it has a backward."""
    if trial.op.stepper is not None:
        return {"step": False}
    return {"forward": False} | ({"forward and backward": True} if trial.differentiable else {})


def _one_call(trial: Trial, kernel: Kernel, backward: bool) -> clock.Call:
    op, inputs = trial.op, dict(trial.inputs)
    if op.stepper is not None:
        params = [torch.nn.Parameter(p.clone()) for p in inputs["params"]]
        for p, grad in zip(params, inputs["gradients"](trial.draw("gradients"), 0), strict=True):
            p.grad = grad
        return kernel(params, **inputs["options"]).step
    if not backward:
        return torch.no_grad()(lambda: call(kernel, op.reference, inputs))
    leaves = {name: inputs[name].detach().requires_grad_() for name in trial.differentiable}
    cotangents = trial.cotangents

    def both() -> Any:
        outputs = by_name(op, call(kernel, op.reference, inputs | leaves))
        return torch.autograd.grad([outputs[n] for n in cotangents], list(leaves.values()), list(cotangents.values()))

    return both


def _settings(peer: Peer, trial: Trial) -> Mapping[str, Kernel] | str:
    """The peer's kernels, or why it is absent."""
    try:
        return peer.settings(trial.inputs)
    except ImportError as error:
        return f"absent: {describe(error)}"


def _measured(trial: Trial, who: str, kernels: Mapping[str, Kernel]) -> Iterator[Row]:
    timer = clock.device_ms if trial.op.stepper is None else clock.wall_ms
    for name, backward in _passes(trial).items():
        for setting, kernel in kernels.items():
            with trial.calling_kernel():
                once = _one_call(trial, kernel, backward)
                figures = {TIME: timer(once), MEMORY: clock.peak_mib(once)}
                if trial.op.stepper is None:
                    figures[HOST] = clock.host_ms(once)
            for check, value in figures.items():
                yield trial.row(check, who, "info", stage=name, reason=setting, value=value)


def timings(op: Op, benchmark: Benchmark, device: str, seed: int) -> Iterator[Row]:
    trial = Trial(op, benchmark.case, device, seed)
    with trial.calling_kernel():
        bandwidth = clock.bytes_per_ms()
        rate = clock.flops_per_ms(trial.case.dtype, torch.backends.cuda.matmul.fp32_precision)
    ceilings = f"{bandwidth / 1e9:.2f} TB/s, {rate / 1e9:.0f} TFLOP/s"
    for name, backward in _passes(trial).items():
        flops, size = benchmark.work(trial.inputs, backward)
        yield trial.row(FLOOR, "", "info", stage=name, reason=ceilings, value=max(flops / rate, size / bandwidth))
    try:
        yield from _measured(trial, OURS, {"": op.kernel})
    except KernelFailure as failure:
        yield trial.failure_row(TIME, failure)
    for peer in benchmark.peers:
        kernels = _settings(peer, trial)
        try:
            if isinstance(kernels, str):
                yield trial.row(TIME, peer.name, "info", reason=kernels)
            else:
                yield from _measured(trial, peer.name, kernels)
        except KernelFailure as failure:
            yield trial.row(TIME, peer.name, "info", reason=str(failure))


def first_call(op: Op, benchmark: Benchmark, device: str, seed: int) -> Iterator[Row]:
    """In a process that has launched no Triton kernel yet."""
    import triton

    trial = Trial(op, benchmark.case, device, seed)
    name, backward = list(_passes(trial).items())[-1]
    try:
        with tempfile.TemporaryDirectory() as triton.knobs.cache.dir, trial.calling_kernel():
            ms = clock.wall_ms_once(_one_call(trial, op.kernel, backward))
        yield trial.row(FIRST_CALL, OURS, "info", stage=name, value=ms)
    except KernelFailure as failure:
        yield trial.failure_row(FIRST_CALL, failure)


def _faults(trial: Trial, op: Op, peer: Peer) -> list[str]:
    """The tensors in which the kernel of `op` fails. A function is judged against the budgets that ours was."""
    trial.swap_kernel(op)
    if op.stepper is not None or peer.case is not None:
        rows = check_trial(Trial(op, peer.case or trial.case, trial.device, trial.seed))
        return [row.tensor or row.reason for row in rows if row.status not in ("pass", "info")]
    try:
        run = trial.run(trial.inputs)
    except KernelFailure as failure:
        return [str(failure)]
    faults = [name for name, x in run.results.items() if trial.judge(name, x).status != "pass"]
    return faults + ([str(run.backward_failure)] if run.backward_failure else [])


def verification(op: Op, benchmark: Benchmark, device: str, seed: int) -> Iterator[Row]:
    trial = Trial(op, dataclasses.replace(benchmark.case, checks=()), device, seed)
    yield from check_trial(trial)
    for peer in benchmark.peers:
        if not isinstance(kernels := _settings(peer, trial), str):
            faults = [name for kernel in kernels.values() for name in _faults(trial, op.with_kernel(kernel), peer)]
            verdict = f"fails {', '.join(dict.fromkeys(faults))}" if faults else "passes"
            yield trial.row(PEER_GATE, peer.name, "info", reason=verdict)


JOBS = {"time": timings, "first call": first_call, "verify": verification}
