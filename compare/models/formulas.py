"""Comparing the model's formula with the reference's, both in fp64. No rounding of the model's is then left."""

from torch import Tensor

from ..budget.verdict import Verdict
from .budgets import PartAsOp, exact_results, result_path
from .parts import Part, has_the_same_values

_SAME_IN_FP32 = 2.0**-22  # Two formulas that agree this closely need no budget.
_SAME = Verdict("pass", {})


def _can_be_compared(own: Part, part: Part) -> bool:
    if own.function is None or own.tables != part.tables:
        return False
    return not any(each.is_random or each.is_tied_to_choices for each in (own, part))


def _own_truths(op: PartAsOp, own: Part) -> dict[str, Tensor]:
    """Return the model's results in fp64, in the form of the reference's."""
    computed = exact_results(own, op.setting) if own.results else []
    by_seen, truths = {port.seen: x for port, x in zip(own.results, computed, strict=True)}, {}
    for number, port in enumerate(op.part.results):
        if (x := by_seen.get(port.seen)) is not None and x.is_floating_point() and x.numel() == port.value.numel():
            truths[result_path(number)] = op.masked(number, x.reshape(port.value.shape))
    return truths


def compare_formulas(op: PartAsOp, own: Part | None) -> dict[str, Verdict] | None:
    """Hold each result of the model's own code to the budget of fp32. None if that code cannot be compared."""
    if own is None or not _can_be_compared(own, op.part):
        return None
    labels = [result_path(number) for number, port in enumerate(op.part.results) if port.value.is_floating_point()]
    pairs = zip(own.inputs, op.part.inputs, strict=False)
    if own.function is op.part.function and all(has_the_same_values(a, b) for a, b in pairs):
        return dict.fromkeys(labels, _SAME)
    exact, verdicts, in_fp32 = _own_truths(op, own), {}, None
    for label in exact.keys() & labels:
        truth = op.oracle.truths[label]
        x, got = exact[label].to(truth.device), op.results[label].to(truth.device).double()
        if ((x == truth) | (x.isnan() & truth.isnan())).all() or (x - truth).norm() <= _SAME_IN_FP32 * truth.norm():
            verdicts[label] = _SAME
        elif (got - x).norm() <= 2 * (got - truth).norm():  # Otherwise a kernel has done something unseen.
            in_fp32 = in_fp32 or PartAsOp(op.part, op.setting, in_fp32=True)
            verdicts[label] = in_fp32.oracle.judge(label, x.float())
    return verdicts
