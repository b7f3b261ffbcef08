"""Each stage inside the kernel, on the kernel's own inputs to it, so that new error is told from inherited error."""

from collections.abc import Iterator

from torch import Tensor

from ...harness.conditions import calling_kernel
from ...harness.failure import KernelFailure
from ...harness.poison import Guarded
from ...row import Kind, Row
from .groups import by_group
from .trial import FunctionTrial


def stages(trial: FunctionTrial) -> Iterator[Row]:
    declared = trial.op.stages
    if declared is None or declared.trace is None or trial.case.window:
        return
    inputs = {name: Guarded(x).tensor if isinstance(x, Tensor) else x for name, x in trial.inputs.items()}
    with calling_kernel(trial):
        trace = dict(declared.trace(**inputs))
    names = [(stage, name) for stage, tensors in declared.order.items() for name in tensors if name in trace]
    budgets = trial.oracle.stages(declared.reference, {name: trace[name] for _, name in names})
    for stage, name in names:
        if trace[name].shape != budgets[name].truth.shape:
            raise KernelFailure(
                Kind.MALFORMED, f"expected shape {list(budgets[name].truth.shape)}, got {list(trace[name].shape)}", name
            )
        verdict = budgets[name].judge(trace[name])
        if verdict.status == "inconclusive":  # A stage may underflow, as a decay does, while the results are sound.
            yield trial.row("stages", name, "info", stage=stage, reason=verdict.figures["reason"])
        else:
            groups = by_group(trial, verdict, budgets[name].tiling)
            yield trial.row("stages", name, verdict.status, stage=stage, **verdict.figures, **groups)
