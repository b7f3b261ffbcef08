"""Each output and each gradient against the truth."""

from collections.abc import Iterable, Iterator

from ...budget.explain import Explainer
from ...budget.oracle import Evidence
from ...budget.verdict import Verdict
from ...result import finite
from ...row import Kind, Row
from ..trial import sought
from .groups import by_group
from .trial import FunctionTrial


class _Explanations:
    """It explains a failure on the kernel's results, or on their twins if those fail too."""

    def __init__(self, trial: FunctionTrial, of_outputs: bool) -> None:
        self._trial = trial
        oracle = trial.oracle.following(trial.first.results)
        oracle = oracle.of_outputs if of_outputs else oracle
        self._as_it_is = Explainer(trial, oracle, lambda *call: trial.run(*call).results)
        self._widened = Explainer(trial, oracle, lambda *call: trial.observe(*call).widened)

    def __call__(self, label: str, verdict: Verdict) -> str:
        trial, models = self._trial, self._trial.oracle.models
        failed = [model for model in models if model.name == verdict.figures["precision"]][-1]
        was_denied = trial.oracle.to_earn(models[-1]) is Evidence.NARROW_MATHS and not failed.level.eager
        if was_denied and label in trial.observation.narrow_maths:
            return self._widened(label, trial.observation.widened[label], failed)
        return self._as_it_is(label, trial.first.results[label], failed)


def _sensitivity(trial: FunctionTrial, label: str, verdict: Verdict) -> float | None:
    """An error that failed at this level would be tried at the wider ones, so the widest of those counts."""
    oracle, results = trial.oracle, trial.first.results
    could_earn_unchecked = oracle.to_earn(oracle.models[-1]) and not trial.can_widen
    if verdict.status != "pass" or could_earn_unchecked:
        return None
    own, widest = verdict.figures.get("sensitivity"), oracle.widest_open_model
    if widest is oracle.models[0] or oracle.following(results) is not oracle:
        return own
    at_widest = oracle.judge_at(widest, label, results[label], results).figures.get("sensitivity")
    return max(filter(None, (own, at_widest)), default=own)


def _rows(trial: FunctionTrial, check: str, labels: Iterable[str]) -> Iterator[Row]:
    oracle, results = trial.oracle, trial.first.results
    first_output = next(iter(oracle.outputs.slots), None)
    explains = trial.explains and not trial.failed  # A wrong forward is reason enough for wrong gradients.
    explanations = _Explanations(trial, of_outputs=check == "accuracy")
    path = trial.op.path(trial.inputs) if trial.op.path and not trial.case.ranks else None
    for label in labels:
        verdict, tiling = trial.judge(label, results[label], results), oracle.tiling(label)
        trial.verdicts[label] = verdict
        fields = (
            verdict.figures | by_group(trial, verdict, tiling) | {"sensitivity": _sensitivity(trial, label, verdict)}
        )
        if verdict.tiles is not None and (verdict.status == "fail" or label == first_output):
            fields["error_map"] = tiling.coarse_map(verdict.tiles)
        if explains and fields.get("kind") is Kind.OVER_BUDGET:
            fields["explanation"] = sought(explanations, label, verdict)
        yield trial.row(check, label, verdict.status, path=path, **fields)


def outputs(trial: FunctionTrial) -> Iterator[Row]:
    random = trial.oracle.random_labels
    yield from _rows(trial, "accuracy", (path for path in trial.oracle.outputs.slots if path not in random))
    yield from trial.no_rule_rows(trial.oracle.unmodelled())
    if trial.case.window:
        return
    for name, measure in trial.op.measures.items():
        yield trial.row("measure", name, "info", value=finite(measure(trial.inputs, trial.first.results)))


def gradients(trial: FunctionTrial) -> Iterator[Row]:
    if trial.first.backward_failure:
        raise trial.first.backward_failure
    yield from _rows(trial, "gradients", trial.call.gradients)
