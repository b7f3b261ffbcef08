"""The same inputs must give the same bits, from the first call on."""

from collections.abc import Iterator

from ...harness.caller import Run
from ...harness.poison import same_bits
from ...row import Kind, Row
from .trial import FunctionTrial


def compare_runs(trial: FunctionTrial, check: str, earlier: Run, later: Run, tensor: str = "") -> Row | None:
    """A row if the runs differ. A kernel that is not held to equal bits may vary within its budget."""
    if later.backward_failure and not earlier.backward_failure:
        return trial.failure_row(check, later.backward_failure, tensor)
    in_both = [label for label in later.results if label in earlier.results]
    changed = ", ".join(label for label in in_both if not same_bits(later.results[label], earlier.results[label]))
    if not changed:
        return None
    if trial.op.own_kernel:
        reason = f"a repeat changed the bits of {changed}"
        return trial.row(check, tensor or changed, "fail", kind=Kind.NOT_REPEATABLE, reason=reason)
    return trial.worst_row(
        check, later, f"a repeat changed {changed}, within the budget", "a repeat went wrong", tensor
    )


def determinism(trial: FunctionTrial) -> Iterator[Row]:
    repeats = 1 if trial.device == "cpu" else 4  # The interpreter has no races.
    rows = [row for _ in range(repeats) if (row := compare_runs(trial, "determinism", trial.first, trial.run()))]
    equal = trial.row("determinism", "results", "pass", reason=f"{repeats + 1} calls gave equal bits")
    yield max(rows, key=lambda row: (row.status == "fail", row.unjudged), default=equal)
