"""Where a case's rows lie. Names and shapes suggest it, and the reference decides: its rows must not affect each other.

The kernel sees only a batch that the reference has accepted, since a wrong guess could make it read out of bounds.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ....declare.slots import Slot
from ....errors import is_out_of_room
from ..trial import FunctionTrial
from .batches import Along, Batching, truths_differ

_NAMES_OF_ROWS = (("batch", "sequence"), ("row",), ("token",))  # The first kind that an input has is the batch.
_NAMES_OF_BOUNDS = ("cu_seq", "indptr", "start_loc", "offsets")
_MOST_OPEN_INPUTS, _MOST_GUESSES = 6, 24
Options = dict[str, list[Along | None]]  # by input: where its rows may lie, the likeliest first. None is nowhere.


def batchings(trial: FunctionTrial) -> list[Batching]:
    """Find the batch. In a call on [batch, token, channel] with no names, the tokens may be a second one."""
    if bounds := _bounds(trial):
        count = len(next(iter(bounds.values())).bounds) - 1
        return _first_valid(trial, count, _packed_options(trial, bounds, count), bounds)
    for names in _NAMES_OF_ROWS:
        for slot in trial.call.inputs.values():
            if (axis := _axis_named(slot, names)) is not None:
                return _first_valid(trial, slot.shape[axis], _named_options(trial, names, slot.shape[axis]))
    shape = next((slot.shape for slot in trial.oracle.outputs.slots.values() if slot.shape), None)
    if shape is None:
        return []
    options = {path: _guessed(slot, [_each_index(shape[0])]) for path, slot in trial.call.inputs.items()}
    found = _first_valid(trial, shape[0], options)
    inputs = trial.call.inputs
    if len(shape) == 3 and all(len(inputs[path].shape) <= 3 for each in found for path in each.inputs):
        along = Along(1, _each_index(shape[1]))
        found += _first_valid(
            trial, shape[1], {path: [along] for path, x in inputs.items() if x.shape[:2] == shape[:2]}
        )
    return found


def _each_index(count: int) -> tuple[int, ...]:
    return tuple(range(count + 1))


def _axis_named(slot: Slot, names: Sequence[str]) -> int | None:
    return next((axis for axis, name in enumerate(slot.axes or ()) if name in names), None)


def _bounds(trial: FunctionTrial) -> dict[str, Along]:
    """Find the inputs that hold the bounds of packed sequences. All must be of as many sequences as the first."""
    static, found = trial.call.paths_under(trial.op.static), dict[str, Along]()
    for path, x in trial.call.tensors.items():
        is_named_so = path in static or any(name in path for name in _NAMES_OF_BOUNDS)
        if is_named_so and x.ndim == 1 and len(x) > 1 and not x.is_floating_point() and x.dtype is not torch.bool:
            if x[0] == 0 and (x.diff() >= 0).all() and all(len(each.bounds) == len(x) for each in found.values()):
                found[path] = Along(0, tuple(x.tolist()))
    return found


def _guessed(slot: Slot, partitions: Sequence[tuple[int, ...]]) -> list[Along | None]:
    """Any axis of the right length may hold the rows, and the first is likeliest."""
    fitting = [Along(axis, each) for axis, size in enumerate(slot.shape) for each in partitions if each[-1] == size]
    first = [along for along in fitting if along.axis == 0 or slot.shape[: along.axis] == (1,)]
    return [*first, None, *(along for along in fitting if along not in first)]


def _as_named(slot: Slot, names: Sequence[str], count: int) -> list[Along | None]:
    """An axis with another name may still go with the rows, as when a pool of states has a slot for each."""
    axis = _axis_named(slot, names)
    if axis is not None and slot.shape[axis] == count:
        return [Along(axis, _each_index(count))]
    return [None, Along(0, _each_index(count))] if slot.shape[:1] == (count,) else [None]


def _named_options(trial: FunctionTrial, names: Sequence[str], count: int) -> Options:
    return {
        path: _as_named(slot, names, count) if slot.axes else _guessed(slot, [_each_index(count)])
        for path, slot in trial.call.inputs.items()
    }


def _packed_options(trial: FunctionTrial, bounds: Mapping[str, Along], count: int) -> Options:
    packings = list(dict.fromkeys(along.bounds for along in bounds.values()))
    options: Options = {}
    for path, slot in trial.call.inputs.items():
        if path in bounds:
            continue
        if slot.axes is None:
            options[path] = _guessed(slot, list(dict.fromkeys([*packings, _each_index(count)])))
        elif tokens := [axis for axis, name in enumerate(slot.axes) if "token" in name or name == "row"]:
            fitting = [each for each in packings if each[-1] <= slot.shape[tokens[0]]]  # Padding may follow the last.
            options[path] = [Along(tokens[0], each) for each in sorted(fitting, key=lambda each: -each[-1])] or [None]
        else:
            options[path] = _as_named(slot, _NAMES_OF_ROWS[0], count)
    return options


def _guesses(options: Options) -> Iterator[dict[str, Along]]:
    """Try the likeliest option of every input first. Of many inputs that are in doubt, the later ones are weights."""
    in_doubt = [path for path, own in options.items() if len(own) > 1]
    open_paths = in_doubt[:_MOST_OPEN_INPUTS]
    settled = {path: own[0] for path, own in options.items() if len(own) == 1}
    choices = itertools.product(*(range(len(options[path])) for path in open_paths))
    guesses = [{path: own[0] for path, own in options.items()}]
    guesses.append(settled | {path: options[path][0] for path in in_doubt[:1]})
    for choice in sorted(choices, key=sum):
        guesses.append(settled | {path: options[path][i] for path, i in zip(open_paths, choice, strict=True)})
    tried: list[dict[str, Along]] = [{}]
    for guess in guesses:
        members = {path: along for path in options if (along := guess.get(path)) is not None}
        if members not in tried and len(tried) <= _MOST_GUESSES:
            tried.append(members)
            yield members


def _first_valid(
    trial: FunctionTrial, count: int, options: Options, bounds: Mapping[str, Along] | None = None
) -> list[Batching]:
    if count == 0:
        return []
    for guess in _guesses(options):
        try:
            batching = _validated(Batching(trial, count, guess, bounds or {}))
        except Exception as error:  # The reference does not take those shapes.
            if is_out_of_room(error):
                raise
            continue
        if batching is not None:
            return [batching]
    return []


def _trial_batch(batching: Batching) -> list[int]:
    """Pick a few rows, out of their order, so that every tensor that holds rows gets another length."""
    count, alongs = batching.count, [*batching.bounds.values(), *batching.inputs.values()]
    by_length = sorted(range(count), key=lambda row: alongs[0].lengths([row]))
    longest, other = by_length[-1], by_length[-2 if batching.bounds and count > 1 else 0]
    batches = [[longest, other]] if count > 1 else []
    if batching.may_repeat_rows:
        batches.append([longest, other, longest + count, other + 2 * count][: 4 if count == 3 else 3])
    for rows in (*batches, [longest], [other]):
        is_a_start = rows == list(range(len(rows)))  # It would agree with an input that was wrongly left whole.
        if (
            len(rows) != count
            and not is_a_start
            and all(0 < sum(along.lengths(rows)) != along.bounds[-1] for along in alongs)
        ):
            return rows
    return [longest]


def _validated(batching: Batching) -> Batching | None:
    """Give the batching with its results, if the reference gives the same rows in a batch of another size and order."""
    trial, count = batching.trial, batching.count
    rows = _trial_batch(batching)
    own = [row for row in dict.fromkeys(rows) if row < count]
    oracle = batching.oracle(rows)
    partitions = list(dict.fromkeys(along.bounds for along in (*batching.bounds.values(), *batching.inputs.values())))
    results, has_mask = {}, False
    for path, slot in trial.oracle.outputs.slots.items():
        shape = oracle.outputs.slots[path].shape
        changed = [axis for axis, sizes in enumerate(zip(slot.shape, shape, strict=True)) if sizes[0] != sizes[1]]
        if not changed:  # It is a total over the batch, or belongs to no row.
            continue
        for along in (Along(changed[0], each) for each in [*partitions, _each_index(count)]):
            if len(changed) == 1 and sum(along.lengths(rows)) == shape[along.axis]:
                in_part = along.of_batch(rows).take(oracle.truths[path], [rows.index(row) for row in own])
                is_masked = _agree_but_for_zeros(along.take(trial.oracle.truths[path], own), in_part)
                if is_masked is not None:
                    results[path], has_mask = along, has_mask or is_masked
                    break
        else:
            return None
    return dataclasses.replace(batching, results=results, has_mask=has_mask) if results else None


def _agree_but_for_zeros(a: Tensor, b: Tensor) -> bool | None:
    """Give None if two truths differ, and otherwise whether a mask has put zeros into only one of them."""
    differ, zero = truths_differ(a, b), (a.double().cpu() == 0) | (b.double().cpu() == 0)
    if (differ & ~zero).any() or (differ.any() and (zero.all() or not a.is_floating_point())):
        return None
    return bool(differ.any())
