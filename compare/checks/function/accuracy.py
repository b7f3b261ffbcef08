"""Each output and each gradient against the truth."""

from collections.abc import Iterator

from ...budget.explain import Explainer
from ...result import finite
from ...row import Kind, Row
from ..trial import sought
from .groups import by_group
from .trial import FunctionTrial


def _rows(trial: FunctionTrial, check: str, names: list[str]) -> Iterator[Row]:
    oracle, results = trial.oracle, trial.first.results
    explains = trial.explains and not trial.failed  # A wrong forward is reason enough for wrong gradients.
    explain = Explainer(trial, oracle.of_outputs if check == "accuracy" else oracle, lambda x: trial.run(x).results)
    for name in names:
        verdict, tiling = oracle.judge(name, results[name], results), oracle.tiling(name)
        fields = verdict.figures | by_group(trial, verdict, tiling)
        if verdict.tiles is not None and (verdict.status == "fail" or name == trial.op.outputs[0]):
            fields["error_map"] = tiling.coarse_map(verdict.tiles)
        if explains and fields.get("kind") is Kind.OVER_BUDGET:
            fields["explanation"] = sought(explain, name, results[name])
        yield trial.row(check, name, verdict.status, **fields)


def outputs(trial: FunctionTrial) -> Iterator[Row]:
    yield from _rows(trial, "accuracy", list(trial.oracle.shapes))
    yield from trial.no_rule_rows(trial.oracle.unmodelled())
    for name, measure in trial.op.measures.items() if not trial.case.window else ():
        yield trial.row("measure", name, "info", value=finite(measure(trial.inputs, trial.first.results)))


def gradients(trial: FunctionTrial) -> Iterator[Row]:
    if trial.first.backward_failure:
        raise trial.first.backward_failure
    yield from _rows(trial, "gradients", [f"d{name}" for name in trial.differentiable])
