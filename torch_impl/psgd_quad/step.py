"""The step of one parameter, as a program of launches."""

import math
from collections.abc import Sequence

from .dense import update_dense
from .diagonal import axis_energies, update_diagonal
from .elementwise import blend, descend, scale_axis, shrink
from .planes import as_operand
from .products import Energies, apply, gram
from .program import Column, Form, Program
from .tiles import Axis


def _axes(program: Program) -> list[Axis]:
    """Return each factor's axis as it lies in scratch."""
    sizes, moved = program.form.sizes, program.moved_axes
    stored = sizes[len(sizes) - moved :] + sizes[: len(sizes) - moved]
    axes = [Axis(math.prod(stored[:i]), n, math.prod(stored[i + 1 :])) for i, n in enumerate(stored)]
    return axes[moved:] + axes[:moved]


def _factors_as_operands(program: Program) -> list[Column]:
    form = program.form
    return [
        as_operand(program, Q, n * n, f"factor {i}") if dense else Q
        for i, (Q, n, dense) in enumerate(zip(program.Q, form.sizes, form.dense, strict=True))
    ]


def _precondition(
    program: Program, x: Column, factors: Sequence[Column], buffers: tuple[str, str]
) -> tuple[Column, Energies, str]:
    """Apply Q^T Q along every axis, writing to the two buffers in turn. x may lie in the second.

    Returns the result, its energies, and the name of the buffer that it does not lie in.
    """
    form, (target, spare) = program.form, buffers
    passes, diagonal = list(zip(_axes(program), factors, form.dense, strict=True)), None
    if sorted(form.dense) == [False, True]:  # The one product of such a matrix applies its diagonal factor too.
        _, diagonal, _ = passes.pop(form.dense.index(False))
    for axis, Q, dense in passes:
        out = program.operand(target, math.prod(form.sizes))
        if dense:
            P = program.operand("square", axis.n**2)
            gram(program, Q, P, Axis(axis.n, axis.n, 1))
            energies = apply(program, x, P, out, axis, diagonal=diagonal, by_rest=diagonal is not None)
        else:
            energies = scale_axis(program, x, Q, out, axis)
        x, target, spare = out, spare, target
    return x, energies, target


def _fit(program: Program, sample: Column) -> None:
    factors = _factors_as_operands(program)
    y, energies, spare = _precondition(program, sample, factors, ("result", "sample"))
    unit = shrink(program, y, energies)
    for index, axis in enumerate(_axes(program)):
        if program.form.dense[index]:
            update_dense(program, y, unit, factors[index], index, axis, spare)
        elif energies.by_rest:
            update_diagonal(program, energies.by_rest, energies.parts, index, axis)
        else:
            update_diagonal(program, *axis_energies(program, y, unit, axis), index, axis)


def _update(program: Program, buffers: tuple[str, str]) -> None:
    momentum = as_operand(program, program.momentum, math.prod(program.form.sizes), buffers[1], program.trailing)
    update, energies, _ = _precondition(program, momentum, _factors_as_operands(program), buffers)
    descend(program, update, energies)


def step_program(form: Form) -> Program:
    """Return the launches that step parameters of this form, but for the rare balancing of their factors."""
    program = Program(form)
    sample = program.operand("sample", math.prod(form.sizes)) if form.fit else None
    blend(program, sample)
    if sample is None:
        _update(program, ("result", "spare"))
    elif form.fit_first:
        _fit(program, sample)
        _update(program, ("result", "sample"))
    else:
        _update(program, ("result", "spare"))
        _fit(program, sample)
    return program
