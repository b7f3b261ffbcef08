"""Faults that no single call shows: what a kernel remembers from one call to the next, and what it reuses."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ...declare import Carry, tree
from ...declare.aliases import laid_out, overwrite
from ...declare.calling import by_output, invoke
from ...harness.caller import Run
from ...harness.conditions import calling_kernel
from ...harness.poison import between_bands
from ...row import Kind, Row
from .trial import FunctionTrial


def _are_bounds(x: Tensor) -> bool:
    """Whether it could be the `cu_seqlens` of several sequences."""
    return x.ndim == 1 and len(x) > 2 and not x[0] and bool((x.diff() >= 0).all())


def _other_bounds(bounds: Tensor) -> Tensor:
    """The same sequences, last first. If that changes nothing, the first boundary moves."""
    other = bounds[-1] - bounds.flip(0)
    if torch.equal(other, bounds):
        other[1] = (other[0] + other[2]) // 3
    return other


def other_values(trial: FunctionTrial) -> dict[str, Tensor]:
    """Valid values for each tensor, which differ from the case's own wherever they can."""
    drawn = tree.tensors_in(trial.case.draw(trial.draw("other inputs")))
    static, other = trial.call.paths_under(trial.op.static), {}
    for path, own in trial.call.tensors.items():
        x = drawn[path].to(own.device) if path in drawn and drawn[path].shape == own.shape else own
        if x.is_floating_point() and x.dtype is not torch.float4_e2m1fn_x2:
            x = (x if x.element_size() > 1 else x.float()) / 2  # torch cannot divide fp8.
        elif path in static and torch.equal(x, own) and _are_bounds(x):
            x = _other_bounds(x)
        other[path] = x
    return other


def fill(tensors: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for path, x in values.items():
        overwrite(tensors[path], x)


def stale(trial: FunctionTrial) -> Iterator[Row]:
    """Call on other values, change every input in place, and call again."""
    tensors = between_bands(trial.call.tensors)
    inputs = trial.call.with_tensors(tensors)
    fill(tensors, other_values(trial))
    trial.run(inputs, backward=False)
    fill(tensors, trial.call.tensors)
    failed = "after the inputs changed in place, the kernel used a stale copy"
    yield trial.worst_row("stale", trial.run(inputs, backward=False), "a change in place is seen", failed)


def held(trial: FunctionTrial) -> Iterator[Row]:
    """A call on other inputs comes between the forward and the backward, and again before the results are read."""
    values, cotangents = other_values(trial), trial.oracle.cotangents

    def another_call() -> None:
        tensors = between_bands(trial.call.tensors)
        fill(tensors, values)
        trial.run(trial.call.with_tensors(tensors), {path: x.clone() for path, x in cotangents.items()})

    failed = "a later call overwrote this one's result, or what it had saved for its backward"
    yield trial.worst_row("held", trial.run(meanwhile=another_call), "a later call leaves the results alone", failed)


def twice(trial: FunctionTrial) -> Iterator[Row]:
    """Run a second backward through one graph. An op that lets a kernel overwrite its inputs has given that up."""
    may_overwrite = any(slot.writable for slot in trial.call.inputs.values())
    if not trial.call.gradients or trial.first.backward_failure or may_overwrite:
        return
    run = trial.run(backward_count=2)
    if (failure := run.backward_failure) and failure.kind in (Kind.RAISED, Kind.REFUSED) and not trial.op.own_kernel:
        reason = f"a second backward raises, and so misleads nobody: {failure}"
        yield trial.row("twice", "gradients", "info", reason=reason)
    else:
        yield trial.worst_row("twice", run, "a second backward is right too", "the first backward spoiled the second")


def _call_on_part(
    trial: FunctionTrial, carry: Carry, part: slice, state: object = None
) -> tuple[dict[str, Tensor], object]:
    """Call the kernel on a part of the carry's axis. Returns its outputs by path, and the state that it leaves."""
    op, call = trial.op, trial.call
    views = {
        path: x[tuple(part if axis == carry.axis else slice(None) for axis in call.inputs[path].axes or ())]
        for path, x in call.tensors.items()
    }
    inputs = call.with_tensors(laid_out(views, Tensor.clone))
    if state is not None:
        inputs.setdefault(tree.branches(carry.starts_from)[-1], None)  # The case may leave this argument out.
        inputs = tree.replaced(inputs, {carry.starts_from: state})
    with calling_kernel(trial), torch.no_grad():
        returned = by_output(op.outputs, invoke(op.kernel, op.reference, inputs))
        returned = tree.replaced(returned, {path: x.clone() for path, x in tree.tensors_in(returned).items()})
        return trial.oracle.outputs.read(returned), dict(tree.walk(returned))[carry.leaves]


def can_continue(trial: FunctionTrial) -> bool:
    """Whether the case leaves a state, and can be cut along the carry's axis."""
    carry = trial.op.carry
    if not carry or carry.leaves not in tree.with_branches(trial.oracle.outputs.slots):
        return False
    return not any(name in trial.inputs for name in trial.op.static) and trial.axis_size(carry.axis) >= 2


def in_parts(trial: FunctionTrial, carry: Carry, bounds: Sequence[int]) -> dict[str, Tensor]:
    """Call the kernel from each bound to the next, on the state that the call before has left, and join the outputs."""
    parts, state = [], None
    for start, stop in itertools.pairwise(bounds):
        outputs, state = _call_on_part(trial, carry, slice(start, stop), state)
        parts.append(outputs)
    results = dict(parts[-1])
    for path, slot in trial.oracle.outputs.slots.items():
        if slot.axes and carry.axis in slot.axes:
            results[path] = torch.cat([part[path] for part in parts], slot.axes.index(carry.axis))
    return results


def continued(trial: FunctionTrial) -> Iterator[Row]:
    """Two calls, of which the second starts from the state that the first has left, must equal one."""
    carry = trial.op.carry
    if carry and can_continue(trial):
        length = trial.axis_size(carry.axis)
        results = in_parts(trial, carry, [0, 1 + length // 3, length])
        yield trial.worst_row("continued", Run(results, {}), "two calls equal one", "when split into two calls")
