"""The diagnosis: the first of seven that applies."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...checks.function import accuracy, stages
from ...checks.function.trial import FunctionTrial
from ...declare import Case, Findings, Inputs, Op
from ...declare.names import check_names
from ...dumps.finiteness import has_nan_or_plus_infinity, is_finite
from ...dumps.subject import Subject
from ...harness.device import require_dtype
from ...harness.failure import KernelFailure
from ...report.text import headline, tile
from ...row import Kind, Row
from .places import places
from .recorded import check_shapes, judge_recorded
from .work import Work

_REPEATS = 3


class Replayed(FunctionTrial):
    on_tensor_cores = True  # A dump's own output comes from a GPU, wherever it is replayed.

    def __init__(self, op: Op, case: Case, device: str, seed: int, share: bool = False) -> None:
        super().__init__(op, case, device, seed, share)
        self.judged_on = device  # The op's own analysis sets the truths beside the dump's tensors.


class Diagnosis(NamedTuple):
    name: str
    sentence: str
    rows: list[Row]
    findings: Findings

    @property
    def signature(self) -> tuple[Any, ...]:
        """What must stay as it is for a smaller dump to show the same failure."""
        failed = [row for row in self.rows if row.status == "fail"]
        staged = next((row.stage for row in failed if row.stage), None)
        return self.name, staged, [(row.tensor, row.kind) for row in failed[:1]]


def _bad_input(subject: Subject, trial: FunctionTrial) -> str | None:
    read, found = subject.replay.reads(trial.inputs), []
    tensors = trial.inputs | {f"d{name}": x for name, x in subject.cotangents.items()}
    for name, x in tensors.items():
        if isinstance(x, Tensor) and not is_finite(x):
            if subject.op.replay is None and not has_nan_or_plus_infinity(x) and is_finite(trial.oracle.truths):
                continue  # The reference takes this -inf in its stride, as it does a mask.
            bad = ~x.isfinite() & read[name] if name in read else ~x.isfinite()
            if bad.any():
                axes = trial.axes(name)
                found.append(f"{name} has {int(bad.count_nonzero()):,} NaN or infinite value(s) ({places(bad, axes)})")
    return f"The input is bad before the kernel runs: {', and '.join(found)}." if found else None


def _beyond(trial: FunctionTrial, peaks: Mapping[str, float]) -> tuple[str | None, str | None]:
    """Whether the truth leaves fp64, and whether it leaves the dtype: in a stage, or in a result."""
    limits = [(f"stage {stage}", peak, trial.case.dtype) for stage, peak in peaks.items()]
    for name, truth in trial.oracle.truths.items():
        if truth.numel() and not trial.oracle.slots[name].exact:
            limits.append((name, float(truth.abs().max()), trial.oracle.slots[name].dtype))
    for what, peak, _ in limits:
        if not math.isfinite(peak):
            return f"The maths is unstable, so no kernel can help: {what} is not finite even in fp64.", None
    for what, peak, dtype in limits:
        if peak > torch.finfo(dtype).max:
            fits = "bf16 or fp32 would hold it" if peak < 3e38 else "scale the inputs down"
            limit = f"{dtype} ends at {torch.finfo(dtype).max:.5g}"
            return None, f"The maths is stable, but {what} reaches {peak:.3g}, and {limit}: {fits}."
    return None, None


def _kernel_rows(trial: FunctionTrial) -> Iterator[Row]:
    try:
        yield from accuracy.outputs(trial)
        yield from accuracy.gradients(trial)
    except KernelFailure as failure:
        yield trial.failure_row("gradients" if trial.has_result else "accuracy", failure)


def _kernel_fault(trial: FunctionTrial, rows: list[Row], work: Work) -> str | None:
    """Run the kernel several times, and keep the rows of the first run that fails."""
    runs, before = [], len(rows)
    for attempt in range(_REPEATS):
        work.now(f"running the kernel{f' again, {attempt + 1} of {_REPEATS}' * bool(attempt)}")
        trial.restart()
        runs.append(list(_kernel_rows(trial)))
        rows[before:] = next((run for run in runs if any(row.status == "fail" for row in run)), runs[0])
        if trial.device == "cpu" and trial.op.own_kernel and not any(row.status == "fail" for row in runs[0]):
            break  # Our kernels cannot vary in the interpreter.
    bad = [run for run in runs if any(row.status == "fail" for row in run)]
    if not bad:
        return None
    first = next(row for row in bad[0] if row.status == "fail")
    how_often = (
        f"every time ({len(runs)} of {len(runs)} runs)"
        if len(bad) == len(runs)
        else f"not every time ({len(bad)} of {len(runs)} runs)"
    )
    if first.worst_tile is None:
        return f"The kernel is at fault, {how_often}: {first.reason}{f' ({first.location})' if first.location else ''}."
    work.now("seeking the first bad stage")
    try:
        rows += stages.stages(trial)
    except KernelFailure as failure:
        rows.append(trial.failure_row("stages", failure))
    where = headline([row for row in rows[before:] if row.status == "fail"])
    parts = filter(None, (where, f"{first.tensor} is worst at {tile(first)}", first.explanation))
    return f"Only the kernel diverges, {how_often}: {'; '.join(parts)}."


def _partition_fault(trial: FunctionTrial, shards: list[Inputs], rows: list[Row]) -> str | None:
    """Run the kernel on each rank's shards: the sum of the outputs must meet the budget of the whole."""
    if not shards or not trial.has_result:
        return None
    name = trial.op.outputs[0]
    try:
        total = torch.stack([trial.run(shard).results[name] for shard in shards]).double().sum(0)
        verdict = trial.oracle.judge(name, total)
        rows.append(trial.row("partition", name, verdict.status, **verdict.figures))
    except KernelFailure as failure:
        rows.append(trial.failure_row("partition", failure))
    if rows[-1].status != "fail":
        return None
    return f"The kernel is right on the whole weights, but not on {len(shards)} ranks' shards: {rows[-1].reason}."


def _ill_conditioned(trial: FunctionTrial) -> str | None:
    for name, budget in trial.oracle.budgets.items():
        spread = budget.judge(budget.truth, dtype=trial.oracle.slots[name].dtype).figures.get("relative_spread")
        eps = torch.finfo(trial.case.dtype).eps
        if spread is not None and spread > math.sqrt(eps):  # More than half of the digits are gone.
            finer = [
                (dtype, spread * torch.finfo(dtype).eps / eps)
                for dtype in (torch.float16, torch.float32, torch.float64)
            ]
            dtype, then = next(((dtype, x) for dtype, x in finer if x < min(1e-2, spread / 2)), finer[-1])
            cost = f"Rounding to {trial.case.dtype} alone costs {name} a relative error of {spread:.1e}"
            return f"{cost}; {dtype} would leave about {then:.0e}."
    return None


def diagnose(
    subject: Subject, name: str, device: str, run_kernel: bool, evidence: bool, tp: int | None, work: Work
) -> Diagnosis:
    """`work` gets the rows and the tables as they come."""
    trial = Replayed(subject.op, subject.case(name), device, 0, share=not run_kernel)
    trial.explains, rows = evidence, work.rows
    check_names(trial)
    work.now("checking the inputs")
    of_shards, shards = subject.replay.partition(trial.inputs, tp) if tp and subject.replay.partition else ([], [])
    rows += of_shards
    if not (bad_input := _bad_input(subject, trial)):
        check_shapes(subject, trial)
    work.now("analysing the maths in fp64")
    findings = subject.replay.investigate(trial.inputs, evidence)
    work.tables += findings.tables
    if bad_input:
        return Diagnosis("bad_input", bad_input, rows, findings)
    if findings.unstable:
        return Diagnosis(
            "unstable_math", f"The maths is unstable, so no kernel can help: {findings.unstable}.", rows, findings
        )
    work.now("running the reference")
    unstable, overflow = _beyond(trial, findings.peaks)
    if sentence := unstable or overflow:
        return Diagnosis("unstable_math" if unstable else "dtype_overflow", sentence, rows, findings)

    # All that needs the device comes first, since a faulty kernel can leave it unusable.
    work.now("finding the budgets")
    recorded, wrong = judge_recorded(subject, trial)
    rows += recorded
    ill = _ill_conditioned(trial)
    skipped = (
        require_dtype(device, trial.case.dtype)
        if run_kernel
        else "the dump is too large for the interpreter; --run-kernel runs it anyway"
    )
    fault = None if skipped else _kernel_fault(trial, rows, work) or _partition_fault(trial, shards, rows)
    if skipped:
        rows.append(
            trial.row("accuracy", "", "unsupported", kind=Kind.UNAVAILABLE, reason=f"the kernel was not run: {skipped}")
        )
    ran = not any(row.status == "unsupported" or row.is_trouble for row in rows)
    rows.sort(key=lambda row: row.check == "recorded")
    agree = (
        "The inputs are clean and the kernel agrees with fp64"
        if ran
        else "The inputs and the maths are sound (the kernel was not judged)"
    )
    if fault:
        return Diagnosis("kernel_fault", fault, rows, findings)
    if wrong:
        return Diagnosis("recorded_output_wrong", f"{agree}, but {wrong}.", rows, findings)
    if ill:
        return Diagnosis("ill_conditioned", ill, rows, findings)
    matched = [row.tensor for row in recorded if row.status == "pass"]
    also = f", and the recorded {', '.join(matched)} match{'es' * (len(matched) == 1)}" * bool(matched)
    return Diagnosis("ok", f"{agree}{also}.", rows, findings)
