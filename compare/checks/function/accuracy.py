"""Each output and each gradient against the truth."""

from collections.abc import Iterator

from ...result import finite
from ...row import Row
from .groups import by_group
from .trial import FunctionTrial


def _rows(trial: FunctionTrial, check: str, names: list[str]) -> Iterator[Row]:
    for name in names:
        verdict, tiling = trial.oracle.judge(name, trial.first.results[name]), trial.oracle.budgets[name].tiling
        shown = verdict.tiles is not None and (verdict.status == "fail" or name == trial.op.outputs[0])
        error_map = tiling.coarse_map(verdict.tiles) if shown and verdict.tiles is not None else None
        yield trial.row(
            check, name, verdict.status, **verdict.figures, **by_group(trial, verdict, tiling), error_map=error_map
        )


def outputs(trial: FunctionTrial) -> Iterator[Row]:
    yield from _rows(trial, "accuracy", list(trial.oracle.shapes))
    for name, measure in trial.op.measures.items() if not trial.case.window else ():
        yield trial.row("measure", name, "info", value=finite(measure(trial.inputs, trial.first.results)))


def gradients(trial: FunctionTrial) -> Iterator[Row]:
    if trial.first.backward_failure:
        raise trial.first.backward_failure
    yield from _rows(trial, "gradients", [f"d{name}" for name in trial.differentiable])
