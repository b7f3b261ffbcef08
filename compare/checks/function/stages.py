"""Each stage inside the kernel, on the kernel's own inputs to it, so that new error is told from inherited error."""

from collections.abc import Iterator

from torch import Tensor

from ...harness.poison import Guarded
from ...result import Row
from ..trial import KernelFailure, Trial
from .groups import by_group


def stages(trial: Trial) -> Iterator[Row]:
    declared = trial.op.stages
    if declared is None or declared.trace is None or trial.case.window:
        return
    inputs = {name: Guarded(x).tensor if isinstance(x, Tensor) else x for name, x in trial.inputs.items()}
    with trial.calling_kernel():
        trace = dict(declared.trace(**inputs))
    names = [(stage, name) for stage, tensors in declared.order.items() for name in tensors if name in trace]
    budgets = trial.oracle.stages(declared.reference, {name: trace[name] for _, name in names})
    for stage, name in names:
        if trace[name].shape != budgets[name].truth.shape:
            raise KernelFailure(
                f"expected shape {list(budgets[name].truth.shape)}, got {list(trace[name].shape)}", name
            )
        verdict = budgets[name].judge(trace[name])
        if verdict.status == "inconclusive":  # A stage may underflow, as a decay does, while the results are sound.
            yield trial.row("stages", name, "info", stage=stage, reason=verdict.figures["reason"])
        else:
            groups = by_group(trial, verdict, budgets[name].tiling)
            yield trial.row("stages", name, verdict.status, stage=stage, **verdict.figures, **groups)
