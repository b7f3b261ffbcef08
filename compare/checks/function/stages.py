"""Each stage inside the kernel, on the kernel's own inputs to it, so that new error is told from inherited error."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ...declare.slots import gradient_label
from ...harness.conditions import calling_kernel
from ...harness.failure import KernelFailure
from ...harness.poison import between_bands
from ...row import Kind, Row
from .groups import by_group
from .trial import FunctionTrial


def _cotangents(trial: FunctionTrial, trace: Callable[..., Any]) -> dict[str, Tensor]:
    """The cotangents by label. There are none if there is no backward to trace or it started from a wrong forward."""
    if not trial.call.gradients or trial.first.backward_failure:
        return {}
    oracle = trial.oracle
    if any(trial.verdicts[path].status == "fail" for path in oracle.outputs.slots):
        return {}
    named = {gradient_label(path): x for path, x in between_bands(oracle.cotangents).items()}
    try:
        inspect.signature(trace).bind_partial(**named)
    except TypeError:  # This trace shows the forward only.
        return {}
    return named


def stages(trial: FunctionTrial) -> Iterator[Row]:
    declared = trial.op.stages
    if declared is None or declared.trace is None or trial.case.window:
        return
    tensors = between_bands(trial.call.tensors)
    cotangents = _cotangents(trial, declared.trace) if declared.backward else {}
    if cotangents:
        tensors |= {slot.path: tensors[slot.path].detach().requires_grad_() for slot in trial.call.gradients.values()}
    inputs = trial.call.with_tensors(tensors)
    with calling_kernel(trial):
        trace = {name: x.detach() for name, x in declared.trace(**inputs, **cotangents).items()}
    order = {**declared.order, **(declared.backward if cotangents else {})}
    names = [(stage, name) for stage, of_stage in order.items() for name in of_stage if name in trace]
    budgets = trial.oracle.stages(declared.reference, {name: trace[name] for _, name in names}, cotangents)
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
