"""An error of the maths that is smaller than one rounding shows as the error that stays when the inputs move."""

from collections.abc import Iterator

import torch

from ...budget.explain import by_fp8_sums
from ...budget.models import RoundingModel
from ...budget.moved import MovedCopies
from ...budget.oracle import Evidence
from ...budget.persistence import Finding, judge_staying, least_limit
from ...budget.verdict import TOOK_TIES
from ...harness.failure import KernelFailure
from ...row import Kind, Row
from ..trial import sought
from .trial import FunctionTrial

_MOST_ELEMENTS = 2**20  # of all the results. Up to 32 copies of them are held at once.


def _is_worth_it(trial: FunctionTrial) -> bool:
    """Each copy costs a call and a truth. A generated case that differs only in its values or calls adds no maths."""
    op, case = trial.op, trial.case
    if case.dtype not in (torch.bfloat16, torch.float16) or case.window or case.gpu_gib:
        return False
    if sum(x.numel() for x in trial.first.results.values()) > _MOST_ELEMENTS:
        return False
    if "persistence" in case.checks:
        return True
    if not (op.space and case.choice):
        return not op.own_kernel
    unusual = op.space.unusual(case.choice).keys() - {"dtype"}
    if op.own_kernel:  # Its fp32 cases see the same maths far more sharply.
        return not unusual
    if unusual & op.space.regimes.keys():  # The suites have the same sizes and options in the usual regime too.
        return False
    return not unusual or bool(unusual & {*op.space.options, *op.space.sizes})


def _labels(trial: FunctionTrial) -> Iterator[str]:
    """The results of which this check could see more than their budget has."""
    for label, verdict in trial.verdicts.items():
        spread, sensitivity = verdict.figures.get("relative_spread"), verdict.figures.get("sensitivity")
        is_plain_pass = verdict.status == "pass" and verdict.figures["reason"] != TOOK_TIES
        if is_plain_pass and spread and sensitivity and least_limit(spread) < sensitivity:
            if trial.oracle.slots[label].dtype.itemsize > 1:
                yield label


class _Judge:
    def __init__(self, trial: FunctionTrial) -> None:
        self._trial = trial
        self.as_it_is = MovedCopies(trial, trial.oracle, lambda *call: trial.run(*call).results)
        self._widened = MovedCopies(trial, trial.oracle, lambda *call: trial.observe(*call).widened)

    def _at(self, model: RoundingModel, copies: MovedCopies, label: str, got: torch.Tensor) -> Finding | None:
        oracle = self._trial.oracle
        spread = oracle.judge_at(model, label, got).figures["relative_spread"]
        return judge_staying(copies, model, label, got, oracle.truths[label], spread) if spread else None

    def __call__(self, label: str) -> Finding | None:
        """Roundings of eager code can stay too. So a kernel that is seen to have those is judged without them."""
        trial, oracle = self._trial, self._trial.oracle
        got, may_earn = trial.first.results[label], oracle.to_earn(oracle.models[-1]) is Evidence.NARROW_MATHS
        finding = None
        if not (may_earn and trial.verdicts[label].figures["precision"] == "eager"):
            finding = self._at(oracle.widest_open_model, self.as_it_is, label, got)
            if finding is None or finding.share <= 1:
                return finding
        if label not in trial.observation.narrow_maths:
            return finding
        if label in trial.observation.widened:
            return self._at(oracle.widest_open_model, self._widened, label, trial.observation.widened[label])
        return self._at(oracle.models[-1], self.as_it_is, label, got)


def _row(trial: FunctionTrial, label: str, finding: Finding | None) -> Row:
    if finding is None:
        return trial.row("persistence", label, "info", reason="the moved inputs say nothing about this result")
    figures = {"relative_error": finding.staying, "budget_used": finding.share}
    if finding.share <= 1:
        return trial.row("persistence", label, "pass", sensitivity=finding.sensitivity, **figures)
    error, limit = f"an error of {finding.staying:.2%}", finding.limit
    if abs(finding.scale) > finding.scale_limit:
        error, limit = f"a scale error of {finding.scale:+.2%}", finding.scale_limit
    reason, cause = f"{error} stays when the inputs move, and rounding explains {limit:.2%}", None
    if trial.explains:
        cause = sought(by_fp8_sums, trial.oracle, label, trial.first.results[label], trial.oracle.widest_open_model)
    explanation = cause or "the maths differs"
    return trial.row(
        "persistence", label, "fail", kind=Kind.OVER_BUDGET, reason=reason, explanation=explanation, **figures
    )


def persistence(trial: FunctionTrial) -> Iterator[Row]:
    labels = list(_labels(trial))
    if not (labels and _is_worth_it(trial)) or trial.oracle.following(trial.first.results) is not trial.oracle:
        return
    judge = _Judge(trial)
    if not judge.as_it_is.anything_moves:
        return
    for label in labels:
        try:
            yield _row(trial, label, judge(label))
        except KernelFailure as failure:
            if failure.kind not in (Kind.RAISED, Kind.REFUSED):
                raise
            yield trial.row("persistence", label, "info", reason=f"it does not take the moved inputs: {failure}")
            return
