"""Each output and each gradient against the truth."""

from collections.abc import Iterable, Iterator

from ...budget.explain import Explainer
from ...result import finite
from ...row import Kind, Row
from ..trial import sought
from .groups import by_group
from .trial import FunctionTrial


def _rows(trial: FunctionTrial, check: str, labels: Iterable[str]) -> Iterator[Row]:
    oracle, results = trial.oracle, trial.first.results
    first_output = next(iter(oracle.outputs.slots), None)
    explains = trial.explains and not trial.failed  # A wrong forward is reason enough for wrong gradients.
    explain = Explainer(trial, oracle.of_outputs if check == "accuracy" else oracle, lambda x: trial.run(x).results)
    path = trial.op.path(trial.inputs) if trial.op.path and not trial.case.ranks else None
    for label in labels:
        verdict, tiling = oracle.judge(label, results[label], results), oracle.tiling(label)
        fields = verdict.figures | by_group(trial, verdict, tiling)
        if verdict.tiles is not None and (verdict.status == "fail" or label == first_output):
            fields["error_map"] = tiling.coarse_map(verdict.tiles)
        if explains and fields.get("kind") is Kind.OVER_BUDGET:
            fields["explanation"] = sought(explain, label, results[label])
        yield trial.row(check, label, verdict.status, path=path, **fields)


def outputs(trial: FunctionTrial) -> Iterator[Row]:
    yield from _rows(trial, "accuracy", trial.oracle.outputs.slots)
    yield from trial.no_rule_rows(trial.oracle.unmodelled())
    if trial.case.window:
        return
    for name, measure in trial.op.measures.items():
        yield trial.row("measure", name, "info", value=finite(measure(trial.inputs, trial.first.results)))


def gradients(trial: FunctionTrial) -> Iterator[Row]:
    if trial.first.backward_failure:
        raise trial.first.backward_failure
    yield from _rows(trial, "gradients", trial.call.gradients)
