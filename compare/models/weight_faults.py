"""The faults of weights: other values, a matrix that is used transposed, and a table that has lost digits."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from ..declare.space import as_text
from ..row import Kind
from .budgets import PartAsOp, exact_results, result_path
from .findings import Cut, Finding, Setting
from .weights import Weight

_MOST_TRANSPOSES = 4  # that are tried in one part
_AMPLIFIED = 8  # times its dtype's eps. No one rounding of a table moves a result so far.


def used_transposed(op: PartAsOp) -> Iterator[Weight]:
    """Yield each square weight whose transpose makes the part pass. The frameworks hold a matrix in opposite ways."""
    part = op.part
    matrices = [port for port in part.inputs if port.weight and port.value.ndim == 2]
    square = [port for port in matrices if port.value.shape == port.value.T.shape]
    for suspect in square[:_MOST_TRANSPOSES]:
        inputs = [replace(port, value=port.value.T) if port is suspect else port for port in part.inputs]
        other = PartAsOp(replace(part, inputs=inputs), op.setting)
        labels = map(result_path, range(len(part.results)))
        if suspect.weight and all(other.judge(label, other.results[label]).status == "pass" for label in labels):
            yield suspect.weight


def narrowed_too_far(op: PartAsOp) -> Iterator[Finding]:
    """The truth has the model's rounded values. The rounding is a fault if the reference's own values would fail.

    A table such as RoPE's frequencies gives an error that grows with the position. If the reference keeps it wider
    than its other weights, it is enough that the rounding is amplified at all.
    """
    part, setting = op.part, op.setting
    narrowed = {port: port.weight for port in part.inputs if port.weight and port.weight.is_narrowed}
    if not narrowed:
        return
    wide = [replace(port, value=narrowed[port].own) if port in narrowed else port for port in part.inputs]
    computed = exact_results(replace(part, inputs=wide), setting)
    results = op.as_results([x.to(port.value.dtype) for x, port in zip(computed, part.results, strict=True)])
    names, dtype = ", ".join(port.label for port in narrowed), next(iter(narrowed)).value.dtype
    explanation = f"the model holds {names} in {as_text(dtype)}, and the reference keeps more digits"
    on_purpose = op.dtype is torch.float32 and not any(x.is_cast_with_the_rest for x in narrowed.values())
    for number, port in enumerate(part.results):
        label, wide_truth = result_path(number), op.masked(number, computed[number])
        verdict = op.oracle.judge(label, results[label], results)
        figures = verdict.figures if verdict.status == "fail" else None
        if figures is None and on_purpose and wide_truth.is_floating_point():
            moved = (op.oracle.truths[label].to(wide_truth.device) - wide_truth).abs()
            if (moved > _AMPLIFIED * torch.finfo(dtype).eps * wide_truth.abs()).any():
                reason = "it amplifies the rounding of a table"
                figures = {"kind": Kind.OVER_BUDGET, "reason": reason, "max_error": float(moved.max())}
        if figures:
            yield setting.finding(
                part.call.name, port.time, "accuracy", port.label, "fail", port, **figures, explanation=explanation
            )


def weights_that_differ(weights: Iterable[Weight], cut: Cut, setting: Setting) -> Iterator[Finding]:
    """A weight that is transposed or reordered is a fault only if the code that reads it fails."""
    first_read: dict[Weight, int] = {}
    faults = {weight: weight.fault for weight in weights if weight.fault}
    for part, judged in cut.judged.items():
        forward_fails = any(finding.row.check != "gradients" for finding in judged.failures)
        for weight in (port.weight for port in part.inputs if port.weight):
            first_read[weight] = min(part.call.given.time, first_read.get(weight, part.call.given.time))
            if forward_fails and weight.source and weight.remark:
                faults[weight] = weight.remark
        faults |= dict.fromkeys(judged.transposed, "it is used transposed")
    never = max(part.call.made.time for part in cut.parts)
    for weight, reason in faults.items():
        module, _, key = weight.name.rpartition(".")
        time = first_read.get(weight, never)
        yield setting.finding(module, time, "weights", key, "fail", kind=Kind.NOT_EQUAL, reason=reason)
