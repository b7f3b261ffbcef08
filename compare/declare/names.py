"""Checking every name in a function's declaration. A misspelt name would switch a check off in silence.

This waits until a case is drawn, since only then are its inputs known. The names inside a nested result wait until the
reference has been traced.
"""

import inspect
from collections.abc import Collection, Iterable, Mapping

import torch

from ..errors import nearest
from . import tree
from .calling import Results, required
from .drawn import DrawnCall
from .slots import Slot, gradient_label

_NEAR_MISS = 0.8


def _expect(drawn: DrawnCall, field: str, names: Iterable[str], known: Collection[str], what: str) -> None:
    for name in names:
        if name not in known:
            guess = nearest(str(name), known)
            hint = f"Did you mean {guess!r}?" if guess else f"Expected one of: {', '.join(sorted(known)) or 'none'}."
            raise drawn.refuse(f"`{field}` has {name!r}, which is not {what}. {hint}")


def _paths(tree_of_values: object) -> set[str]:
    return tree.with_branches(path for path, _ in tree.walk(tree_of_values))


def _input_names(drawn: DrawnCall) -> set[str]:
    """The names that may stand for an input, or for a branch of the inputs."""
    op = drawn.op
    parameters = inspect.signature(op.reference).parameters.values()
    arguments = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if not takes_any:
        _expect(drawn, "draw", drawn.inputs, arguments, "an argument of the reference")
    if missing := [name for name in required(op.reference) if name not in {*drawn.inputs, "marks"}]:
        raise drawn.refuse(f"the reference needs {missing[0]!r}, which `draw` does not give")
    known = arguments | set(drawn.inputs) | tree.with_branches(drawn.call.tensors)
    if takes_any:  # An optional input then shows only in the cases that have it, or by having axes.
        known |= {name for name in op.axes if not nearest(name, known, _NEAR_MISS)}

    declared = {*op.differentiable, *op.static, *op.fixed_strides, *op.not_widened}
    nested = {name for name in (*declared, *op.mutates, *op.axes) if name.partition(".")[0] in known}
    sought = nested | declared if takes_any else nested
    for case in (drawn.case, *op.cases):  # Another case may have what this one lacks.
        if sought <= known:
            break
        if case is drawn.case:
            known |= _paths(drawn.inputs)
        elif not case.gpu_gib:
            known |= _paths(DrawnCall(op, case, drawn.device, drawn.seed).inputs)
    return known


def _check_no_tensor_is_hidden(drawn: DrawnCall) -> None:
    """A tensor in any other kind of object would be neither widened for the reference nor guarded from the kernel."""
    for path, leaf in tree.leaves(drawn.inputs).items():
        if isinstance(leaf, torch.Tensor | type) or inspect.ismodule(leaf):
            continue
        inside = leaf.state_dict() if isinstance(leaf, torch.nn.Module) else getattr(leaf, "__dict__", None)
        if any(isinstance(node, torch.Tensor) and node.is_floating_point() for _, node in tree.walk(inside)):
            raise drawn.refuse(
                f"the input {path} is a {type(leaf).__name__} that holds tensors, which the reference cannot be given "
                "in fp64. Pass them in a dict, a list, a tuple or a dataclass."
            )


def _check_differentiable(drawn: DrawnCall) -> None:
    op, call = drawn.op, drawn.call
    present = {path: node for path, node in tree.walk(drawn.inputs) if node is not None and tree.children(node) != {}}
    floats = tree.with_branches(path for path, x in call.tensors.items() if x.is_floating_point())
    for name in op.differentiable:
        is_judged = drawn.case.gradients and not tree.innermost(name, drawn.case.frozen)
        if is_judged and name in present and name not in floats:
            raise drawn.refuse(f"`differentiable` has {name!r}, which is not a tensor of floats, and holds none")
    if both := [slot.path for slot in call.gradients.values() if tree.innermost(slot.path, op.static)]:
        raise drawn.refuse(f"{both[0]} is both `static` and `differentiable`")


def _result_fields(drawn: DrawnCall) -> dict[str, Iterable[str]]:
    """The fields in which a name may stand for a result or its cotangent, with those names."""
    op, case = drawn.op, drawn.case
    return {
        "output_dtypes": {**op.output_dtypes, **case.output_dtypes},
        "unordered": op.unordered,
        "cotangents": tree.leaves(case.cotangents),
        "mutates": op.mutates,
        "axes": {**op.axes, **case.axes},
        "sharding": case.sharding.placements if case.sharding else (),
    }


def check_names(drawn: DrawnCall) -> None:
    """Raise `BadInput` for the first name in the declaration that stands for nothing, or that cannot apply."""
    op, case = drawn.op, drawn.case
    inputs = _input_names(drawn)
    for field in ("differentiable", "static", "fixed_strides", "not_widened"):
        _expect(drawn, field, getattr(op, field), inputs, "an input")
    _check_no_tensor_is_hidden(drawn)
    _check_differentiable(drawn)
    differentiable = {name for name in inputs if tree.innermost(name, op.differentiable)}
    _expect(drawn, "frozen", case.frozen, differentiable | tree.with_branches(op.differentiable), "in `differentiable`")
    labels = [*op.outputs, *map(gradient_label, op.differentiable)]
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise drawn.refuse(f"two results are named {repeated[0]!r}, among `outputs` and the gradients")

    outputs, gradients = set(op.outputs), set(map(gradient_label, differentiable))
    cotangents = set(map(gradient_label, op.outputs))
    if not op.differentiable and (in_vain := set(op.mutates) & cotangents - inputs):
        raise drawn.refuse(f"`mutates` has the cotangent {min(in_vain)}, but no input is `differentiable`")
    stages: set[str] = set()
    if op.stages:
        stages = {name for names in {**op.stages.order, **op.stages.backward}.values() for name in names}
    allowed = {
        "output_dtypes": (outputs, "an output"),
        "unordered": (outputs, "an output"),
        "cotangents": (outputs, "an output"),
        "mutates": (inputs | cotangents, "an input or a cotangent"),
        "axes": (inputs | outputs | gradients | cotangents | stages, "an input, an output or a stage"),
        "sharding": (inputs | outputs | gradients, "an input, an output or a gradient"),
    }
    for field, names in _result_fields(drawn).items():
        known, what = allowed[field]
        _expect(
            drawn, field, [tree.innermost(name, known & (outputs | cotangents)) or name for name in names], known, what
        )
    _check_axis_counts(drawn, drawn.call.inputs)
    _check_axis_names(drawn, inputs)


def _check_axis_names(drawn: DrawnCall, inputs: Collection[str]) -> None:
    op, case = drawn.op, drawn.case
    declarations = (op.axes, *(each.axes for each in (case, *op.cases)))
    axes = {axis for declared in declarations for names in declared.values() for axis in names}
    named_tile_axes = [axis for axis in op.tile if not axis.removeprefix("axis").isdigit()]
    _expect(drawn, "tile", named_tile_axes, axes, "in `axes`")
    _expect(drawn, "window", case.window, axes, "in `axes`")
    if op.carry:
        _expect(drawn, "carry", [op.carry.axis], axes, "in `axes`")
        _expect(drawn, "carry", [op.carry.starts_from], inputs, "an input")
        leaves = tree.innermost(op.carry.leaves, op.outputs) or op.carry.leaves
        _expect(drawn, "carry", [leaves], op.outputs, "an output")
    if op.groups:
        _expect(drawn, "groups", [op.groups.labels], inputs, "an input")
        _expect(drawn, "groups", [op.groups.axis], axes, "in `axes`")


def check_result_names(drawn: DrawnCall, results: Results) -> None:
    """As `check_names`, for the names that lead into a nested result."""
    _check_axis_counts(drawn, results.slots)
    if taken := results.slots.keys() & drawn.call.gradients.keys():
        raise drawn.refuse(f"two results are named {min(taken)!r}, among `outputs` and the gradients")
    for name in drawn.op.unordered:
        inside = [slot for path, slot in results.slots.items() if name in tree.branches(path)]
        if inside and not any(slot.exact for slot in inside):
            raise drawn.refuse(f"`unordered` has {name!r}, which holds no integers. Name the ids that order it.")
    given = [name for name, nesting in results.nesting.items() if nesting is not None]
    roots = {*given, *map(gradient_label, given)} - set(drawn.inputs)
    paths = _paths(results.nesting)
    known = paths | set(map(gradient_label, paths))
    fields = _result_fields(drawn) | {"carry": [drawn.op.carry.leaves] if drawn.op.carry else []}
    for field, names in fields.items():
        _expect(drawn, field, [name for name in names if tree.innermost(name, roots)], known, "among the results")


def _check_axis_counts(drawn: DrawnCall, slots: Mapping[str, Slot]) -> None:
    for path, slot in slots.items():
        if slot.axes and len(slot.axes) != len(slot.shape):
            count, shape = len(slot.axes), list(slot.shape)
            raise drawn.refuse(f"`axes` gives {path} the {count} axes {slot.axes}, but its shape is {shape}")
