"""Cutting a dump along its named axes for as long as the same failure remains."""

from collections.abc import Callable, Iterator, Mapping

from torch import Tensor

from ...declare import tree
from ...declare.slots import Axes, Call
from ...dumps.op_dump import OpDump


def shrink(dump: OpDump, still_fails: Callable[[OpDump], bool]) -> OpDump:
    every_axis = dict.fromkeys(axis for axes in _axes(dump, dump.tensors).values() for axis in axes)
    for axis in dump.replay.shrinks or every_axis:
        while smaller := next(filter(still_fails, _smaller_dumps(dump, axis)), None):
            dump = smaller
    return dump


def _smaller_dumps(dump: OpDump, axis: str) -> Iterator[OpDump]:
    """Yield each half of the dump along an axis, and then three quarters from either end."""
    length = _length(dump, axis)
    for kept in dict.fromkeys((length - length // 2, length - length // 4)):
        if dump.replay.shortest <= kept < length:
            for part in (slice(0, kept), slice(length - kept, length)):
                if smaller := _cut(dump, axis, part):
                    yield smaller


def _cut(dump: OpDump, axis: str, part: slice) -> OpDump | None:
    sliced_inputs = tree.replaced(dump.inputs, _sliced(dump, dump.tensors, axis, part))
    inputs, output_is_a_slice = dump.replay.mend(dump.inputs, sliced_inputs, axis, part)
    if dump.recorded and not output_is_a_slice:  # Any recorded output would then look wrong.
        return None
    return dump._replace(
        inputs=inputs,
        recorded=_sliced(dump, dump.recorded, axis, part),
        cotangents=_sliced(dump, dump.cotangents, axis, part),
    )


def _sliced(dump: OpDump, tensors: Mapping[str, Tensor], axis: str, part: slice) -> dict[str, Tensor]:
    """Cut each tensor along the axis, and along any other that the op says goes with it."""
    cuts = dump.replay.along(dump.inputs, axis, part)  # by "axis", or for one tensor alone by "tensor.axis"
    sliced = dict(tensors)
    for path, axes in _axes(dump, tensors).items():
        index = tuple(cuts.get(f"{path}.{name}", cuts.get(name, slice(None))) for name in axes)
        if any(each != slice(None) for each in index):
            sliced[path] = tensors[path][index].clone()
    return sliced


def _axes(dump: OpDump, tensors: Mapping[str, Tensor]) -> dict[str, Axes]:
    """Give the names of the axes of inputs or outputs, by path. A tensor may have them from its branch."""
    call = Call(dump.op, dump.case("shrink"), dump.inputs)
    return {path: call.result(path, tuple(x.shape), x.is_floating_point()).axes or () for path, x in tensors.items()}


def _length(dump: OpDump, axis: str) -> int:
    tensors = dump.tensors
    return next(
        (tensors[path].shape[axes.index(axis)] for path, axes in _axes(dump, tensors).items() if axis in axes), 0
    )
