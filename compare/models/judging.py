"""The verdict on one part."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import psutil
import torch
from torch import Tensor

from ..budget.verdict import Verdict
from ..declare.slots import gradient_label
from ..declare.space import as_text
from ..errors import CannotJudge
from ..row import Kind, Status, trouble_row
from .budgets import PartAsOp, input_path, result_path, working_dtype
from .findings import THE_MODEL, Finding, Judged, Setting
from .formulas import compare_formulas
from .parts import Part, Port
from .weight_faults import narrowed_too_far, used_transposed

OwnPart = Callable[[Part], Part | None]  # It gives the same part in the model's own code, if that can be recorded.
_NEARLY_ALL = 0.9  # of the squared error. If a multiple of the truth explains so much, the row names it.
_NEGLIGIBLE = 2.0**-10  # of a part's largest gradient
_MOST_REMARKS = 3
_LARGE_BYTES = 2**31
_COPIES_IN_FP64 = 14  # of a part's tensors, which its verdict may hold at once
_LEAST_OF_TF32 = 0.05  # of its budget
_MAY_BE_TF32 = "tf32, which tl.dot takes by default, errs by this much; verify_call can tell it from a fault"
_CANCELS = "a gradient cancels to nearly zero, and the model's is within rounding of that"
_DRAWS = "it draws random numbers, and not those of the reference. Call eval() on both, or use verify_call on it"
_HIDDEN = "its formula is not the reference's: rounding hides that here, but would not in fp32"
_SAME_FORMULA = "its maths is the reference's, so a narrow dtype, a kernel or the compiler is at fault"


def _multiple(got: Tensor, truth: Tensor) -> str | None:
    got, truth = got.to(truth.device).double(), truth.double()
    factor = float((got * truth).sum() / truth.square().sum())
    explains = (got - factor * truth).square().sum() < (1 - _NEARLY_ALL) * (got - truth).square().sum()
    return f"it is {factor:.5g} times the truth" if explains else None


def _overflow(got: Tensor, truth: Tensor) -> Verdict | None:
    """A budget lets a value be infinite if its dtype cannot hold the truth. In a model that is where a NaN begins."""
    if not (count := int((got.to(truth.device).double().isinf() & truth.isfinite()).sum())):
        return None
    reason = f"{count:,} of its values overflow {as_text(got.dtype)}, and the model's results are not finite"
    return Verdict("fail", {"kind": Kind.NOT_FINITE, "reason": reason})


def _cancels(op: PartAsOp, label: str, verdict: Verdict) -> bool:
    """The cotangents of attention's keys sum to zero but for their rounding, which is then a bias's whole truth."""
    norms = {each: float(x.norm()) for each, x in op.oracle.truths.items() if each not in op.results}
    spread = verdict.figures["relative_spread"]
    return spread is not None and spread * norms[label] <= _NEGLIGIBLE * max(norms.values())


def _has_the_size_of_tf32(op: PartAsOp, label: str) -> bool:
    verdict = PartAsOp(op.part, op.setting._replace(allows_tf32=lambda part: True)).judge(label, op.results[label])
    return verdict.status == "pass" and (verdict.figures.get("budget_used") or 0) > _LEAST_OF_TF32


def _gradient_of(label: str) -> str:
    return f"d({label})" if "." in label else gradient_label(label)


class _PartJudge:
    def __init__(self, part: Part, setting: Setting, own_part: OwnPart) -> None:
        self._part, self._setting, self._own_part, self.judged = part, setting, own_part, Judged()

    def _add(self, check: str, label: str, status: Status, port: Port | None = None, **fields: Any) -> None:
        call, time = self._part.call, port.time if port else self._part.call.made.time
        if status == "fail" and self._part.is_random:
            status, fields = "inconclusive", {"kind": Kind.UNAVAILABLE, "reason": _DRAWS}
        fields["dtype"] = as_text(working_dtype(self._part))
        self.judged.findings.append(self._setting.finding(call.name, time, check, label, status, port, **fields))

    def _unjudged(self, check: str, label: str, reason: str) -> None:
        self._add(check, label, "unsupported", kind=Kind.UNAVAILABLE, reason=reason)

    def run(self) -> None:
        part, judged = self._part, self.judged
        if part.function is None:
            self._unjudged("accuracy", "", f"its code in the reference cannot be run in fp64: {part.lost}")
            return
        if not part.results:
            self._add("accuracy", "", "pass", reason="it only hands tensors on, as the reference does")
            return
        if not (op := PartAsOp(part, self._setting)).is_confirmed():
            self._unjudged("accuracy", "", "its code in the reference gives other values in torch than in JAX")
            return
        self._forward(op)
        if any((x.row.check, x.row.kind) == ("accuracy", Kind.OVER_BUDGET) for x in judged.failures):
            judged.transposed += used_transposed(op)
            self._blame_overwriters()
        if not judged.failures:
            judged.near_ties = op.near_ties()
            judged.findings += narrowed_too_far(op)
        if not judged.failures:
            self._gradients(op)

    def _forward(self, op: PartAsOp) -> None:
        ports = {result_path(number): port for number, port in enumerate(self._part.results)}
        verdicts = {label: op.judge(label, op.results[label]) for label in ports}
        if not self._setting.ends_finite:
            verdicts = {x: _overflow(op.results[x], op.oracle.truths[x]) or verdict for x, verdict in verdicts.items()}
        formulas = None
        if op.has_16_bits or any(verdict.status == "fail" for verdict in verdicts.values()):
            formulas = compare_formulas(op, self._own_part(self._part))
            self.judged.by_budget_alone = formulas is None and op.has_16_bits
        for label, port in ports.items():
            verdict, check, formula = verdicts[label], "accuracy", (formulas or {}).get(label)
            if port.seen and (spread := verdict.figures.get("relative_spread")):
                self.judged.spreads[port.seen] = spread
            if verdict.status != "fail" and formula and formula.status == "fail":
                verdict, check = replace(formula, figures=formula.figures | {"reason": _HIDDEN}), "maths"
            explanation = self._explanation(op, label, check, formula) if verdict.status == "fail" else None
            self._add(check, port.label, verdict.status, port, **verdict.figures, explanation=explanation)

    def _blame_overwriters(self) -> None:
        """A child that spoils a tensor which this code goes on to read is at fault for the results after it."""
        findings = self.judged.findings
        for child, path in self._part.overwritten:
            time = child.made.time
            if later := [i for i, x in enumerate(findings) if x.row.status == "fail" and x.order[1] > time]:
                for i in later:
                    findings[i] = findings[i]._replace(row=replace(findings[i].row, status="inconclusive"))
                reason = f"it overwrites this argument, which {self._part.call.name or 'the model'} reads afterwards"
                findings.append(
                    self._setting.finding(child.name, time, "memory", path, "fail", kind=Kind.BAD_MEMORY, reason=reason)
                )

    def _explanation(self, op: PartAsOp, label: str, check: str, formula: Verdict | None) -> str | None:
        remarks: list[str | None] = []
        if formula and check == "accuracy":
            remarks.append({"fail": "the maths differs", "pass": _SAME_FORMULA}.get(formula.status))
        if op.results[label].is_floating_point():
            remarks.append(_multiple(op.results[label], op.oracle.truths[label]))
        if op.dtype is torch.float32 and formula is None and _has_the_size_of_tf32(op, label):
            remarks.append(_MAY_BE_TF32)
        remarks += [*self._part.remarks, *(port.weight.remark for port in self._part.inputs if port.weight)]
        return "; ".join([*dict.fromkeys(filter(None, remarks))][:_MOST_REMARKS]) or None

    def _gradients(self, op: PartAsOp) -> None:
        part, of_weights = self._part, self._part.weight_gradients()
        if part.lost_gradients and any(port.cotangent is not None for port in part.results):
            self._unjudged("gradients", "", f"in the reference, {part.lost_gradients}")
            return
        uncovered = set(of_weights)
        for number, port in enumerate(part.inputs):
            if (label := gradient_label(input_path(number))) in op.oracle.slots:
                source, got = port.weight and port.weight.source, port.gradient
                if source and of_weights.keys() >= set(source.names):
                    got = source.take(of_weights)
                uncovered -= set(source.names if source else ())
                self._gradient(op, label, port, torch.zeros_like(port.value) if got is None else got)
        for name in sorted(uncovered):
            reason = "no weight that the reference reads here was found to hold the same values"
            self._unjudged("gradients", _gradient_of(part.call.relative(name)), reason)

    def _gradient(self, op: PartAsOp, label: str, port: Port, got: Tensor) -> None:
        got = got.to(self._setting.device, port.value.dtype)
        verdict, explanation = op.judge(label, got), None
        if verdict.status == "inconclusive" and port.weight and _cancels(op, label, verdict):
            verdict = Verdict("pass", verdict.figures | {"kind": None, "reason": _CANCELS})
        if verdict.status == "fail":
            explanation = _multiple(got, op.oracle.truths[label])
            if port.weight and (self._part.call.kind, self._setting.device, op.dtype.itemsize) == (
                "LayerNorm",
                "cpu",
                2,
            ):
                explanation = explanation or "on a CPU, torch's layer_norm sums these gradients in 16 bits"
        self._add(
            "gradients", _gradient_of(port.label), verdict.status, port, **verdict.figures, explanation=explanation
        )


def make_room() -> None:
    """Free the GPU memory that torch no longer uses, which JAX cannot take from it."""
    if torch.cuda.memory_reserved() > _LARGE_BYTES:
        gc.collect()
        torch.cuda.empty_cache()


def judge_part(part: Part, setting: Setting, own_part: OwnPart) -> Judged:
    """A part that the GPU has no room for is judged on the host, if that has."""
    if setting.device == "cpu":
        return _judged(part, setting, own_part)
    in_fp64 = 8 * sum(port.value.numel() for port in (*part.inputs, *part.results))
    if in_fp64 > _LARGE_BYTES:
        make_room()
    judged = _judged(part, setting, own_part)
    if any(finding.row.kind is Kind.OUT_OF_ROOM for finding in judged.findings):
        make_room()
        if _COPIES_IN_FP64 * in_fp64 < psutil.virtual_memory().available:
            return _judged(part, setting._replace(on_the_host=True), own_part)
    return judged


def _judged(part: Part, setting: Setting, own_part: OwnPart) -> Judged:
    """A fault of the judge's own leaves this part unjudged, and the others go on."""
    judge = _PartJudge(part, setting, own_part)
    try:
        judge.run()
    except CannotJudge:
        raise
    except Exception as error:
        row = trouble_row(setting.op, part.call.name or THE_MODEL, "accuracy", error)
        judge.judged.findings.append(Finding(row, part.call.name, (1, part.call.made.time)))
    return judge.judged
