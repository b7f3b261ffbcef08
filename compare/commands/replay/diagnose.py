"""The diagnosis: the first of seven that applies."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...checks.function import accuracy, stages
from ...checks.function.groups import by_group, suspects
from ...checks.function.trial import FunctionTrial
from ...dumps.subject import Subject
from ...errors import BadInput
from ...harness.device import require_dtype
from ...harness.failure import KernelFailure
from ...op import Findings, Inputs
from ...op.names import check_names
from ...report.digest import headline, number, tile
from ...result import fold
from ...row import Kind, Row

_PLACES = ("expert", "sequence", "batch", "head", "token")
_REPEATS = 3


class _Replayed(FunctionTrial):
    on_tensor_cores = True  # A dump's own output comes from a GPU, wherever it is replayed.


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


def places(bad: Tensor, axes: Sequence[str] | None) -> str:
    """Where a mask is true, such as "experts 17-24" or "head 3, tokens 5-9"."""
    parts = []
    for axis in _PLACES:
        if axes and axis in axes and len(axes) == bad.ndim and (axis != "batch" or len(bad) > 1):
            found = bad.movedim(axes.index(axis), 0).reshape(bad.shape[axes.index(axis)], -1).any(1).nonzero().flatten()
            runs = fold(found.tolist()).split(", ")
            more = f", ... ({len(found):,} in all)" if len(runs) > 24 else ""
            parts.append(f"{axis}{'s' * (len(found) > 1 and axis != 'batch')} {', '.join(runs[:24])}{more}")
    return "; ".join(parts) or f"first at index {bad.nonzero()[0].tolist()}"


def _bad_input(subject: Subject, trial: FunctionTrial) -> str | None:
    read, found = subject.replay.reads(trial.inputs), []
    tensors = trial.inputs | {f"d{name}": x for name, x in subject.cotangents.items()}
    for name, x in tensors.items():
        # The extremes show a NaN or an infinity, with no temporary of the tensor's size.
        if isinstance(x, Tensor) and x.is_floating_point() and x.numel() and not all(y.isfinite() for y in x.aminmax()):
            bad = ~x.isfinite() & read[name] if name in read else ~x.isfinite()
            if bad.any():
                axes = trial.axes(name) or trial.axes(name[1:])
                found.append(f"{name} has {int(bad.count_nonzero()):,} NaN or infinite value(s) ({places(bad, axes)})")
    return f"The input is bad before the kernel runs: {', and '.join(found)}." if found else None


def _beyond(trial: FunctionTrial, peaks: Mapping[str, float]) -> tuple[str | None, str | None]:
    """Whether the truth leaves fp64, and whether it leaves the dtype: in a stage, or in a result."""
    limits = [(f"stage {stage}", peak, trial.case.dtype) for stage, peak in peaks.items()]
    for name, truth in trial.oracle.truths.items():
        if truth.numel() and name not in trial.oracle.exact:
            limits.append((name, float(truth.abs().max()), trial.oracle.dtype_of(name)))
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


def _kernel_fault(trial: FunctionTrial, rows: list[Row]) -> str | None:
    """Run the kernel several times, and keep the rows of the first run that fails."""
    runs = []
    for _ in range(_REPEATS):
        trial.restart()
        runs.append(list(_kernel_rows(trial)))
        if trial.device == "cpu" and trial.op.strict and not any(row.status == "fail" for row in runs[0]):
            break  # Our kernels cannot vary in the interpreter.
    bad = [run for run in runs if any(row.status == "fail" for row in run)]
    rows += (bad or runs)[0]
    if not bad:
        return None
    first = next(row for row in rows if row.status == "fail")
    how_often = (
        f"every time ({len(runs)} of {len(runs)} runs)"
        if len(bad) == len(runs)
        else f"not every time ({len(bad)} of {len(runs)} runs)"
    )
    if first.worst_tile is None:
        return f"The kernel is at fault, {how_often}: {first.reason}{f' ({first.location})' if first.location else ''}."
    try:
        rows += stages.stages(trial)
    except KernelFailure as failure:
        rows.append(trial.failure_row("stages", failure))
    where = headline([row for row in rows if row.status == "fail"])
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


def _recorded(trial: FunctionTrial, recorded: Tensor) -> tuple[Row, str | None]:
    name = trial.op.outputs[0]
    budget = trial.oracle.budgets[name]
    if recorded.squeeze().shape != budget.truth.squeeze().shape or recorded.is_floating_point() == (
        name in trial.oracle.exact
    ):
        expected = f"{'integers' if name in trial.oracle.exact else 'floats'} of shape {list(budget.truth.shape)}"
        raise BadInput(f"output: expected {expected}, got {recorded.dtype} {list(recorded.shape)}")
    got = recorded.to(trial.device).reshape(budget.truth.shape)
    verdict = trial.oracle.judge(name, got)
    row = trial.row("recorded", "output", verdict.status, **verdict.figures, **by_group(trial, verdict, budget.tiling))
    if verdict.status != "fail" or verdict.tiles is None:
        return row, None
    bad = budget.tiling.per_index(verdict.tiles, got.ndim) > 1 if got.ndim else verdict.tiles > 1
    if not bad.any():
        return row, f"it is off throughout, by {number(row.relative_error)}"
    if not got.isfinite().all():  # Then the tokens are known exactly, not only by tile.
        exact = budget.judge(torch.where(got.isfinite(), got, budget.truth))
        bad = ~got.isfinite() if exact.status != "fail" else bad
    where = places(bad, trial.axes(name))
    for group, blamed in (row.groups or {}).items():
        if others := set(suspects(trial, bad.flatten(1).any(1))) - set(blamed):
            where += f" (every token of {group} {fold(others)} is among those too)"
    return row, f"{headline([row])} would explain it, at {where}" if row.groups else f"it is wrong at {where}"


def _ill_conditioned(trial: FunctionTrial) -> str | None:
    for name, budget in trial.oracle.budgets.items():
        spread = budget.judge(budget.truth, dtype=trial.output_dtype(name)).figures.get("relative_spread")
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


def diagnose(subject: Subject, name: str, device: str, run_kernel: bool, evidence: bool, tp: int | None) -> Diagnosis:
    trial = _Replayed(subject.op, subject.case(name), device, 0, share=not run_kernel)
    trial.explains = evidence
    check_names(trial)
    rows, shards = subject.replay.partition(trial.inputs, tp) if tp and subject.replay.partition else ([], [])
    bad_input = _bad_input(subject, trial)
    findings = subject.replay.investigate(trial.inputs, evidence)
    if bad_input:
        return Diagnosis("bad_input", bad_input, rows, findings)
    if findings.unstable:
        return Diagnosis(
            "unstable_math", f"The maths is unstable, so no kernel can help: {findings.unstable}.", rows, findings
        )
    for name, x in subject.cotangents.items():
        if x.shape != trial.oracle.shapes.get(name):
            raise BadInput(
                f"d{name}: expected the shape of {name}, {trial.oracle.shapes.get(name)}, got {tuple(x.shape)}"
            )
    unstable, overflow = _beyond(trial, findings.peaks)
    if sentence := unstable or overflow:
        return Diagnosis("unstable_math" if unstable else "dtype_overflow", sentence, rows, findings)

    # All that needs the device comes first, since a faulty kernel can leave it unusable.
    recorded, wrong = _recorded(trial, subject.recorded) if subject.recorded is not None else (None, None)
    ill = _ill_conditioned(trial)
    skipped = (
        require_dtype(device, trial.case.dtype)
        if run_kernel
        else "the dump is too large for the interpreter; --run-kernel runs it anyway"
    )
    fault = None if skipped else _kernel_fault(trial, rows) or _partition_fault(trial, shards, rows)
    if skipped:
        rows.append(
            trial.row("accuracy", "", "unsupported", kind=Kind.UNAVAILABLE, reason=f"the kernel was not run: {skipped}")
        )
    ran = not any(row.status == "unsupported" or row.is_trouble for row in rows)
    rows += [recorded] if recorded else []
    agree = (
        "The inputs are clean and the kernel agrees with fp64"
        if ran
        else "The inputs and the maths are sound (the kernel was not judged)"
    )
    if fault:
        return Diagnosis("kernel_fault", fault, rows, findings)
    if wrong:
        return Diagnosis(
            "recorded_output_wrong", f"{agree}, but the dump's own output does not match: {wrong}.", rows, findings
        )
    if ill:
        return Diagnosis("ill_conditioned", ill, rows, findings)
    return Diagnosis("ok", f"{agree}{', and the recorded output matches' if recorded else ''}.", rows, findings)
