"""Cutting a dump along its named axes for as long as the same failure remains."""

from collections.abc import Callable, Iterator

from torch import Tensor

from ...declare import Inputs
from ...dumps.subject import Subject


def _sliced(subject: Subject, tensors: Inputs, axis: str, part: slice) -> Inputs:
    known = {**subject.op.axes, **subject.replay.case(subject.inputs).get("axes", {})}
    cuts = subject.replay.along(subject.inputs, axis, part)

    def cut(name: str, x: Tensor) -> Tensor:
        own = {key.split(".")[-1]: x for key, x in cuts.items() if key.split(".")[0] in (key, name)}
        return (
            x[tuple(own.get(a, slice(None)) for a in known.get(name, ()))].clone()
            if set(own) & set(known.get(name, ()))
            else x
        )

    return {name: cut(name, x) if isinstance(x, Tensor) else x for name, x in tensors.items()}


def _size(subject: Subject, axis: str) -> int:
    found = ((subject.op.axes.get(name, ()), x) for name, x in subject.inputs.items() if isinstance(x, Tensor))
    return next((x.shape[axes.index(axis)] for axes, x in found if axis in axes), 0)


def _cut(subject: Subject, axis: str, part: slice) -> Subject | None:
    inputs, same_output = subject.replay.mend(subject.inputs, _sliced(subject, subject.inputs, axis, part), axis, part)
    if subject.recorded and not same_output:  # Any recorded output would then look wrong.
        return None
    return subject._replace(
        inputs=inputs,
        recorded=_sliced(subject, subject.recorded, axis, part),
        cotangents=_sliced(subject, subject.cotangents, axis, part),
    )


def _parts(n: int, shortest: int) -> Iterator[slice]:
    """Each half, then three quarters from either end."""
    for keep in dict.fromkeys((n - n // 2, n - n // 4)):
        yield from (slice(0, keep), slice(n - keep, n)) if shortest <= keep < n else ()


def shrink(subject: Subject, still_fails: Callable[[Subject], bool]) -> Subject:
    every_axis = tuple(dict.fromkeys(axis for name in subject.inputs for axis in subject.op.axes.get(name, ())))
    for axis in subject.replay.shrinks or every_axis:
        while True:
            candidates = (_cut(subject, axis, part) for part in _parts(_size(subject, axis), subject.replay.shortest))
            smaller = next((candidate for candidate in candidates if candidate and still_fails(candidate)), None)
            if smaller is None:
                break
            subject = smaller
    return subject
