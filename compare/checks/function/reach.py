"""How far a case reaches into a kernel: how long its axes are, and which parameters it leaves alone."""

import functools
import inspect

from ...declare.calling import parameters_of, required
from ...declare.drawn import DrawnCall

# Real kernels take only one of these: a pack is a batch of one, and a matrix-vector product has one row.
_MAY_BE_SINGLE = {"batch", "head", "sequence", "slot", "row"}
# Beside a state for each of these, one token is a step of decoding.
_OF_STATES = {"sequence", "slot"}
_GIVEN_TO_RANKS = ("mesh", "group")


def axis_lengths(drawn: DrawnCall) -> dict[str, int]:
    """The greatest length of each axis among the inputs, but for the axes on which a length of 1 is not trivial."""
    slots = drawn.call.inputs.values()
    first_unnamed = 1 if any(len(slot.shape) > 2 for slot in slots) else 0  # The first is then taken for a batch.
    lengths: dict[str, int] = {}
    for slot in slots:
        for index, length in enumerate(slot.shape):
            if slot.axes:
                lengths[slot.axes[index]] = max(length, lengths.get(slot.axes[index], 0))
            elif index >= first_unnamed:
                lengths[f"axis {index} of {slot.path}"] = length
    if lengths.keys() & _OF_STATES:
        lengths.pop("token", None)
    return {axis: length for axis, length in lengths.items() if axis not in _MAY_BE_SINGLE}


def unset_parameters(drawn: DrawnCall) -> list[str]:
    """The kernel's parameters that keep their defaults in this case."""
    kernel, given = drawn.op.kernel, set(drawn.inputs)
    by_position = [name for name in required(drawn.op.reference) if name in given]
    given.difference_update(by_position)
    if isinstance(kernel, functools.partial):
        given.update(kernel.keywords)
    if drawn.case.ranks:
        given.update(_GIVEN_TO_RANKS)
    return [
        parameter.name
        for index, parameter in enumerate(parameters_of(kernel) or ())
        if parameter.default is not parameter.empty
        and parameter.name not in given
        and (index >= len(by_position) or parameter.kind is inspect.Parameter.KEYWORD_ONLY)
    ]
