"""The diagnosis of one call of an op: the first of seven that applies."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch

from ...checks.function import accuracy, stages
from ...declare import Inputs
from ...declare.names import check_names
from ...declare.slots import gradient_label
from ...dumps.finiteness import has_nan_or_plus_infinity, is_finite
from ...dumps.op_dump import OpDump
from ...harness.device import require_dtype
from ...harness.failure import KernelFailure
from ...report.text import headline, tile
from ...row import Kind, Row
from .places import count_and_places
from .recorded import check_shapes, describe_faults, judge_recorded
from .state import ReplayState
from .trial import ReplayTrial

_KERNEL_RUNS = 3
_UNSTABLE = "The maths is unstable, so no kernel can help"


class Diagnosis(NamedTuple):
    name: str
    sentence: str
    rows: list[Row]
    judged_paths: Collection[str] = ()  # of the recorded tensors that got a verdict

    @property
    def signature(self) -> tuple[object, ...]:
        """What must stay as it is for a smaller dump to show the same failure."""
        failed = _failed(self.rows)
        first_stage = next((row.stage for row in failed if row.stage), None)
        return self.name, first_stage, [(row.tensor, row.kind) for row in failed[:1]]


def diagnose(
    dump: OpDump,
    case_name: str,
    device: str,
    runs_kernel: bool,
    state: ReplayState,
    *,
    evidence: bool = True,
    tp: int | None = None,
) -> Diagnosis:
    """Diagnose a dump. `state` gets the rows and the tables as they come. Without `evidence`, there are no tables."""
    trial, rows = ReplayTrial(dump, case_name, device, runs_kernel), state.rows
    trial.explains = evidence
    check_names(trial)
    state.doing = "checking the inputs"
    shards: list[Inputs] = []
    if tp and dump.replay.partition:
        shard_rows, shards = dump.replay.partition(trial.inputs, tp)
        rows += shard_rows
    bad_input = _bad_input(dump, trial)
    if not bad_input:
        check_shapes(dump, trial)
    state.doing = "analysing the maths in fp64"
    findings = dump.replay.investigate(trial.inputs, evidence)
    state.tables += findings.tables
    if bad_input:
        return Diagnosis("bad_input", bad_input, rows)
    if findings.unstable:
        return Diagnosis("unstable_math", f"{_UNSTABLE}: {findings.unstable}.", rows)
    state.doing = "running the reference"
    if out_of_range := _out_of_range(trial, findings.peaks):
        return Diagnosis(*out_of_range, rows)

    # All that needs the device comes before the kernel, since a faulty one can leave the device unusable.
    state.doing = "finding the budgets"
    recorded = judge_recorded(dump, trial)
    rows += [each.row for each in recorded.values()]
    ill_conditioned = _ill_conditioned(trial)
    kernel_fault = _judge_kernel(trial, runs_kernel, shards, state)
    rows.sort(key=lambda row: row.check == "recorded")

    sound = "The inputs are clean and the kernel agrees with fp64"
    if any(row.status == "unsupported" or row.is_trouble for row in rows):
        sound = "The inputs and the maths are sound (the kernel was not judged)"
    if kernel_fault:
        return Diagnosis("kernel_fault", kernel_fault, rows, recorded)
    if faults := describe_faults(list(recorded.values())):
        return Diagnosis("recorded_output_wrong", f"{sound}, but {faults}.", rows, recorded)
    if ill_conditioned:
        return Diagnosis("ill_conditioned", ill_conditioned, rows, recorded)
    if matched := [each.row.tensor for each in recorded.values() if each.row.status == "pass"]:
        sound += f", and the recorded {', '.join(matched)} {'matches' if len(matched) == 1 else 'match'}"
    return Diagnosis("ok", f"{sound}.", rows, recorded)


def _failed(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.status == "fail"]


def _bad_input(dump: OpDump, trial: ReplayTrial) -> str | None:
    read_masks, found = dump.replay.reads(trial.inputs), []
    tensors = trial.call.tensors | {gradient_label(path): x for path, x in dump.cotangents.items()}
    for label, x in tensors.items():
        if is_finite(x):
            continue
        if dump.op.replay is None and not has_nan_or_plus_infinity(x) and is_finite(trial.oracle.truths):
            continue  # The reference takes this -inf in its stride, as it does a mask.
        bad = ~x.isfinite() & read_masks[label] if label in read_masks else ~x.isfinite()
        if bad.any():
            found.append(count_and_places(label, bad, trial.axes(label)))
    return f"The input is bad before the kernel runs: {', and '.join(found)}." if found else None


def _out_of_range(trial: ReplayTrial, stage_peaks: Mapping[str, float]) -> tuple[str, str] | None:
    """Give a diagnosis and its sentence, if a true value of a stage or a result is beyond fp64 or beyond its dtype."""
    peaks = [(f"stage {stage}", peak, trial.case.dtype) for stage, peak in stage_peaks.items()]
    for label, truth in trial.oracle.truths.items():
        slot = trial.oracle.slots[label]
        if truth.numel() and not slot.exact:
            peaks.append((label, float(truth.abs().max()), slot.dtype))
    for what, peak, _ in peaks:
        if not math.isfinite(peak):
            return "unstable_math", f"{_UNSTABLE}: {what} is not finite even in fp64."
    for what, peak, dtype in peaks:
        if peak > torch.finfo(dtype).max:
            limit = f"{dtype} ends at {torch.finfo(dtype).max:.5g}"
            advice = "bf16 or fp32 would hold it" if peak < 3e38 else "scale the inputs down"
            return "dtype_overflow", f"The maths is stable, but {what} reaches {peak:.3g}, and {limit}: {advice}."
    return None


def _ill_conditioned(trial: ReplayTrial) -> str | None:
    """A call is ill-conditioned if rounding alone costs a result more than half of the dtype's digits."""
    eps = torch.finfo(trial.case.dtype).eps
    for label, budget in trial.oracle.budgets.items():
        spread = budget.judge(budget.truth, dtype=trial.oracle.slots[label].dtype).figures.get("relative_spread")
        if spread is None or spread <= math.sqrt(eps):
            continue
        for dtype in (torch.float16, torch.float32, torch.float64):
            finer_spread = spread * torch.finfo(dtype).eps / eps
            if finer_spread < min(1e-2, spread / 2):
                break
        cost = f"Rounding to {trial.case.dtype} alone costs {label} a relative error of {spread:.1e}"
        return f"{cost}; {dtype} would leave about {finer_spread:.0e}."
    return None


def _judge_kernel(trial: ReplayTrial, runs_kernel: bool, shards: list[Inputs], state: ReplayState) -> str | None:
    """Run the kernel if that is possible, and say what is wrong with it."""
    obstacle: str | None = "the dump is too large for the interpreter; --run-kernel runs it anyway"
    if runs_kernel:
        obstacle = require_dtype(trial.device, trial.case.dtype)
    if obstacle:
        reason = f"the kernel was not run: {obstacle}"
        state.rows.append(trial.row("accuracy", "", "unsupported", kind=Kind.UNAVAILABLE, reason=reason))
        return None
    return _fault_on_whole(trial, state) or _fault_on_shards(trial, shards, state.rows)


def _kernel_rows(trial: ReplayTrial) -> Iterator[Row]:
    try:
        yield from accuracy.outputs(trial)
        yield from accuracy.gradients(trial)
    except KernelFailure as failure:
        yield trial.failure_row("gradients" if trial.has_result else "accuracy", failure)


def _fault_on_whole(trial: ReplayTrial, state: ReplayState) -> str | None:
    """Run the kernel several times, and keep the rows of the first run that fails."""
    rows, start = state.rows, len(state.rows)
    runs: list[list[Row]] = []
    while len(runs) < _KERNEL_RUNS:
        state.doing = f"running the kernel again, {len(runs) + 1} of {_KERNEL_RUNS}" if runs else "running the kernel"
        trial.restart()
        runs.append(list(_kernel_rows(trial)))
        rows[start:] = next((run for run in runs if _failed(run)), runs[0])
        if trial.device == "cpu" and trial.op.own_kernel and not _failed(runs[0]):
            break  # Our kernels cannot vary in the interpreter.
    failures = sum(bool(_failed(run)) for run in runs)
    if not failures:
        return None
    first = _failed(rows[start:])[0]
    how_often = f"{'every' if failures == len(runs) else 'not every'} time ({failures} of {len(runs)} runs)"
    if first.worst_tile is None:
        location = f" ({first.location})" if first.location else ""
        return f"The kernel is at fault, {how_often}: {first.reason}{location}."
    state.doing = "seeking the first bad stage"
    try:
        rows += stages.stages(trial)
    except KernelFailure as failure:
        rows.append(trial.failure_row("stages", failure))
    parts = (headline(_failed(rows[start:])), f"{first.tensor} is worst at {tile(first)}", first.explanation)
    return f"Only the kernel diverges, {how_often}: {'; '.join(filter(None, parts))}."


def _fault_on_shards(trial: ReplayTrial, shards: list[Inputs], rows: list[Row]) -> str | None:
    """Run the kernel on each rank's shards. The sum of the outputs must meet the budget of the whole."""
    if not shards or not trial.has_result:
        return None
    output = trial.op.outputs[0]
    try:
        total = torch.stack([trial.run(shard).results[output] for shard in shards]).double().sum(0)
        verdict = trial.judge(output, total)
        rows.append(trial.row("partition", output, verdict.status, **verdict.figures))
    except KernelFailure as failure:
        rows.append(trial.failure_row("partition", failure))
    if rows[-1].status != "fail":
        return None
    return f"The kernel is right on the whole weights, but not on {len(shards)} ranks' shards: {rows[-1].reason}."
