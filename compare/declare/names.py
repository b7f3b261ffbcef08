"""Checking every name and rank in a function's declaration. A misspelt name would switch a check off in silence.

This waits until a case is drawn, since only then are its inputs known.
"""

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence

from torch import Tensor

from ..errors import nearest
from .calling import required
from .drawn import Drawn

_NEAR_MISS = 0.8


def _expect(drawn: Drawn, field: str, names: Iterable[str], known: Collection[str], what: str) -> None:
    for name in names:
        if name not in known:
            guess = nearest(str(name), known)
            hint = f"Did you mean {guess!r}?" if guess else f"Expected one of: {', '.join(sorted(known)) or 'none'}."
            raise drawn.refuse(f"{field} has {name!r}, which is not {what}. {hint}")


def _arguments(drawn: Drawn) -> set[str]:
    """The names that an input may have."""
    op = drawn.op
    parameters = inspect.signature(op.reference).parameters.values()
    named = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if not takes_any:
        _expect(drawn, "`draw`", drawn.inputs, named, "an argument of the reference")
    if missing := [name for name in required(op.reference) if name not in {*drawn.inputs, "marks"}]:
        raise drawn.refuse(f"the reference needs {missing[0]!r}, which `draw` does not give")
    named |= set(drawn.inputs)
    if takes_any:  # An optional input then shows only in the cases that have it, or by having axes.
        named |= {name for name in op.axes if not nearest(name, named, _NEAR_MISS)}
        for other in (Drawn(op, case, drawn.device, drawn.seed) for case in op.cases if not case.gpu_gib):
            if not {*op.differentiable, *op.static, *op.not_widened} <= named:
                named |= set(other.inputs)
    return named


def check_names(drawn: Drawn) -> None:
    op, case = drawn.op, drawn.case
    inputs = _arguments(drawn)
    for field in ("differentiable", "static", "not_widened"):
        _expect(drawn, f"`{field}`", getattr(op, field), inputs, "an input")
    _expect(drawn, "`frozen`", case.frozen, op.differentiable, "in `differentiable`")
    for name in drawn.differentiable:
        if not (isinstance(x := drawn.inputs[name], Tensor) and x.is_floating_point()):
            raise drawn.refuse(f"`differentiable` has {name!r}, which is not a tensor of floats")
    results = [*op.outputs, *(f"d{name}" for name in op.differentiable)]
    if twice := [name for name in results if results.count(name) > 1]:
        raise drawn.refuse(f"two results are named {twice[0]!r}, among `outputs` and the gradients")

    cotangents = {f"d{name}" for name in op.outputs}
    _expect(drawn, "`mutates`", op.mutates, inputs | cotangents, "an input or a cotangent")
    _expect(drawn, "`output_dtypes`", {**op.output_dtypes, **case.output_dtypes}, op.outputs, "an output")
    _expect(drawn, "`cotangents`", case.cotangents, op.outputs, "an output")

    if case.sharding:
        _expect(drawn, "`sharding`", case.sharding.placements, {*inputs, *results}, "an input, an output or a gradient")

    axes = {**op.axes, **case.axes}
    stages = (
        [name for names in {**op.stages.order, **op.stages.backward}.values() for name in names] if op.stages else []
    )
    tensors = {*inputs, *results, *stages, *cotangents}
    tensors |= {name.rstrip("0123456789") for name in tensors}
    _expect(drawn, "`axes`", axes, tensors, "an input, an output or a stage")
    check_ranks(drawn, {name: x.shape for name, x in drawn.tensors.items()})

    declared = (op.axes, *(each.axes for each in (case, *op.cases)))
    named_axes = {axis for each in declared for names in each.values() for axis in names}
    _expect(drawn, "`tile`", [axis for axis in op.tile if not axis[4:].isdigit()], named_axes, "in `axes`")
    _expect(drawn, "`window`", case.window, named_axes, "in `axes`")
    if op.carry:
        _expect(drawn, "`carry`", [op.carry.axis], named_axes, "in `axes`")
        _expect(drawn, "`carry`", [op.carry.starts_from], inputs, "an input")
        _expect(drawn, "`carry`", [op.carry.leaves], op.outputs, "an output")
    if op.groups:
        _expect(drawn, "`groups`", [op.groups.labels], inputs, "an input")
        _expect(drawn, "`groups`", [op.groups.axis], named_axes, "in `axes`")


def check_ranks(drawn: Drawn, shapes: Mapping[str, Sequence[int]]) -> None:
    for name, axes in {**drawn.op.axes, **drawn.case.axes}.items():
        if axes and name in shapes and len(axes) != len(shapes[name]):
            raise drawn.refuse(
                f"`axes` gives {name} the {len(axes)} axes {axes}, but its shape is {list(shapes[name])}"
            )
