"""A sequence must keep its bits when it is cut into calls that pass a state on, as in chunked prefill and decoding."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from ....declare import Carry
from ....harness.failure import KernelFailure
from ....row import Kind, Row
from ..sequences import can_continue, in_parts
from ..trial import FunctionTrial
from .bits import Difference, first_difference

_DECODED_STEPS = 16


def cut_invariance(trial: FunctionTrial, check: str) -> Iterator[Row]:
    carry = trial.op.carry
    if carry is None:
        return
    if not can_continue(trial):
        yield trial.row(check, "", "info", reason="this case was not cut: it is packed, too short, or leaves no state")
        return
    length, tried = trial.axis_size(carry.axis), 0
    whole = in_parts(trial, carry, [0, length])
    for bounds in _ways_to_cut(length):
        if (parts := _in_parts_unless_refused(trial, carry, bounds)) is None:
            continue
        tried += 1
        if difference := first_difference(whole, parts):
            bounds, difference = _smallest(trial, carry, bounds) or (bounds, difference)
            reason = (
                f"one call on {bounds[-1]} along `{carry.axis}` and {_described(bounds)} give other bits: {difference}"
            )
            yield trial.row(
                check, difference.path, "fail", kind=Kind.BROKEN_PROPERTY, reason=reason, max_error=difference.largest
            )
            return
    if tried:
        reason = f"{length} along `{carry.axis}` kept their bits when cut in {tried} ways"
        yield trial.row(check, ", ".join(whole), "pass", reason=reason)
    else:
        reason = f"the kernel refuses every part of the {length} along `{carry.axis}`"
        yield trial.row(check, "", "unsupported", kind=Kind.UNAVAILABLE, reason=reason)


def _ways_to_cut(length: int) -> list[tuple[int, ...]]:
    """Cut at a whole tile and inside one, decode after a prefill, and decode from the start."""
    at_a_tile, steps = 2 ** ((length - 1).bit_length() - 1), min(_DECODED_STEPS, length)
    ways = [[at_a_tile], [1 + length // 3], range(length - steps, length), range(1, steps + 1)]
    return list(dict.fromkeys(tuple(sorted({0, *cuts, length})) for cuts in ways))


def _in_parts_unless_refused(trial: FunctionTrial, carry: Carry, bounds: Sequence[int]) -> dict[str, Tensor] | None:
    try:
        return in_parts(trial, carry, bounds)
    except KernelFailure as failure:
        if trial.op.own_kernel or not failure.is_loud(trial.device):
            raise
        return None


def _smallest(trial: FunctionTrial, carry: Carry, bounds: Sequence[int]) -> tuple[tuple[int, ...], Difference] | None:
    """Find a short start of the sequence that one cut changes."""
    lengths = {2, 3, *(2**power + 1 for power in range(2, bounds[-1].bit_length())), bounds[-1]}
    for length in sorted(each for each in lengths if each <= bounds[-1]):
        if (whole := _in_parts_unless_refused(trial, carry, [0, length])) is None:
            continue
        for cut in dict.fromkeys([1, length - 1, length // 2]):
            parts = _in_parts_unless_refused(trial, carry, [0, cut, length])
            if parts is not None and (difference := first_difference(whole, parts)):
                return (0, cut, length), difference
    return None


def _described(bounds: Sequence[int]) -> str:
    if len(bounds) == 3:
        return f"two calls on {bounds[1]} and {bounds[2] - bounds[1]}"
    return f"{len(bounds) - 1} calls that are cut at {bounds[1]}, {bounds[2]} and so on up to {bounds[-2]}"
