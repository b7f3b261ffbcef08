"""Faults that no single call shows: what a kernel remembers from one call to the next, and what it reuses."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...declare import Inputs
from ...declare.calling import by_name, call
from ...harness.caller import Run
from ...harness.conditions import calling_kernel
from ...harness.poison import Guarded, overwrite
from ...row import Kind, Row
from .trial import FunctionTrial


def _are_bounds(x: Tensor) -> bool:
    return x.ndim == 1 and len(x) > 2 and not x[0] and bool((x.diff() >= 0).all())


def _other_values(trial: FunctionTrial) -> dict[str, Tensor]:
    """Valid values for each tensor, which differ from the case's own wherever they can."""
    drawn, other = trial.case.draw(trial.draw("other inputs")), {}
    for name, own in trial.tensors.items():
        x = (
            drawn[name].to(own.device)
            if isinstance(drawn.get(name), Tensor) and drawn[name].shape == own.shape
            else own
        )
        if x.is_floating_point():
            x = (x if x.element_size() > 1 else x.float()) / 2  # torch cannot divide fp8.
        elif name in trial.op.static and torch.equal(x, own) and _are_bounds(x):
            x = x[-1] - x.flip(0)  # the same sequences, last first
            x[1] = (x[0] + x[2]) // 3 if torch.equal(x, own) else x[1]
        other[name] = x
    return other


def _filled(trial: FunctionTrial, values: dict[str, Tensor]) -> Inputs:
    inputs = trial.inputs | {name: Guarded(x).tensor for name, x in trial.tensors.items()}
    for name, x in values.items():
        overwrite(inputs[name], x)
    return inputs


def stale(trial: FunctionTrial) -> Iterator[Row]:
    """Call on other values, change every input in place, and call again."""
    inputs = _filled(trial, _other_values(trial))
    trial.run(inputs, backward=False)
    for name, x in trial.tensors.items():
        overwrite(inputs[name], x)
    failed = "after the inputs changed in place, the kernel used a stale copy"
    yield trial.worst_row("stale", trial.run(inputs, backward=False), "a change in place is seen", failed)


def held(trial: FunctionTrial) -> Iterator[Row]:
    """A call on other inputs comes between the forward and the backward, and again before the results are read."""
    values, cotangents = _other_values(trial), trial.oracle.cotangents

    def another_call() -> None:
        trial.run(_filled(trial, values), {name: x.clone() for name, x in cotangents.items()})

    failed = "a later call overwrote this one's result, or what it had saved for its backward"
    yield trial.worst_row("held", trial.run(meanwhile=another_call), "a later call leaves the results alone", failed)


def twice(trial: FunctionTrial) -> Iterator[Row]:
    """A second backward through one graph. An op that lets a kernel overwrite its inputs has given that up."""
    if not trial.differentiable or trial.first.backward_failure or set(trial.op.mutates) & set(trial.inputs):
        return
    run = trial.run(backwards=2)
    if (failure := run.backward_failure) and failure.kind in (Kind.RAISED, Kind.REFUSED) and not trial.op.own_kernel:
        yield trial.row(
            "twice", "gradients", "info", reason=f"a second backward raises, and so misleads nobody: {failure}"
        )
    else:
        yield trial.worst_row("twice", run, "a second backward is right too", "the first backward spoiled the second")


def continued(trial: FunctionTrial) -> Iterator[Row]:
    """Two calls, of which the second starts from the state that the first has left, must equal one."""
    op, carry = trial.op, trial.op.carry
    if not carry or carry.leaves not in trial.oracle.shapes or any(name in trial.inputs for name in op.static):
        return
    length, parts = trial.axis_size(carry.axis), list[dict[str, Any]]()
    for part in (slice(0, 1 + length // 3), slice(1 + length // 3, None)) if length > 1 else ():
        inputs = trial.inputs | {
            name: x[tuple(part if axis == carry.axis else slice(None) for axis in trial.axes(name) or ())].clone()
            for name, x in trial.tensors.items()
        }
        inputs |= {carry.starts_from: parts[0][carry.leaves]} if parts else {}
        with calling_kernel(trial), torch.no_grad():
            parts.append({name: x.clone() for name, x in by_name(op, call(op.kernel, op.reference, inputs)).items()})
    results = {
        name: torch.cat([x[name] for x in parts], axes.index(carry.axis)) if carry.axis in axes else parts[1][name]
        for name, axes in ((name, trial.axes(name) or ()) for name in trial.oracle.shapes if parts)
    }
    if results:
        yield trial.worst_row("continued", Run(results, {}), "two calls equal one", "when split into two calls")
