"""A dump, recognised: its op, that op's arguments, and what else it recorded."""

import dataclasses
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import BadInput
from ..op import Case, Inputs, Op, Replay
from ..op.calling import required
from .entries import Entries
from .reading import MAX_GIB, load_dump


class Subject(NamedTuple):
    op: Op
    inputs: Inputs
    recorded: Tensor | None  # what the suspect kernel gave as the first output
    cotangents: dict[str, Tensor]
    notes: list[str]

    @property
    def replay(self) -> Replay:
        return self.op.replay or Replay()

    def case(self, name: str) -> Case:
        dtype = next(x.dtype for x in self.inputs.values() if isinstance(x, Tensor) and x.is_floating_point())
        changes = self.replay.case(self.inputs)
        tensors = {name: x for name, x in self.inputs.items() if isinstance(x, Tensor) and name in self.op.axes}
        if any(x.ndim != len(self.op.axes[name]) for name, x in tensors.items()):  # say, with a batch axis in front
            changes = {"axes": dict.fromkeys(self.op.axes, ())} | changes
        return Case(
            name,
            lambda draw: self.inputs,
            dtype,
            checks=(),
            gradients=bool(self.cotangents),
            cotangents=self.cotangents,
            **changes,
        )

    def entries(self) -> dict[str, Any]:
        recorded = {} if self.recorded is None else {"output": self.recorded}
        return {"op": self.op.name, **self.inputs, **recorded, **{f"d{name}": x for name, x in self.cotangents.items()}}


def _needs(op: Op) -> tuple[str, ...]:
    if op.replay and op.replay.needs:
        return op.replay.needs
    return required(op.reference)


def _recognise(entries: Entries, ops: Mapping[str, Op], names: list[str]) -> Op:
    if isinstance(name := entries.raw("op"), str) and name in ops:
        return ops[name]
    # Of two ops with the same arguments, the later one is the more general.
    best = max(reversed(list(ops.values())), key=lambda op: sum(name in entries for name in _needs(op)))
    if not any(name in entries for name in _needs(best)):
        shown = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
        raise BadInput(f"no op has arguments named like its entries ({shown or 'none'}). Use --rename OLD=NEW.")
    return best


def _any_op_arguments(op: Op, entries: Entries) -> Inputs:
    inputs: Inputs = {}
    for name in inspect.signature(op.reference).parameters:
        if name in entries or name in _needs(op):
            is_scalar = isinstance(entries.raw(name), int | float | str)
            inputs[name] = entries.raw(name) if is_scalar else entries.tensor(name)
    return inputs


def recognise(
    values: Mapping[str, Any], ops: Mapping[str, Op], op: Op | None = None, must_use: tuple[str, ...] = ()
) -> Subject:
    entries = Entries(values)
    op = op or _recognise(entries, ops, list(values))
    try:
        op, inputs = (
            op.replay.arguments(op, entries)
            if op.replay and op.replay.arguments
            else (op, _any_op_arguments(op, entries))
        )
    except (TypeError, ValueError) as error:  # the op's own checks of shapes and dtypes
        raise BadInput(str(error)) from error
    recorded = next((entries.tensor(name) for name in ("output", op.outputs[0]) if name in entries), None)
    cotangents = {
        name: entries.tensor(f"d{name}") for name in op.outputs if op.differentiable and f"d{name}" in entries
    }
    if unused := [name for name in must_use if name not in entries.used]:
        raise BadInput(f"--set {unused[0]}: {op.name} has no such argument")
    return Subject(op, inputs, recorded, cotangents, entries.notes)


def open_dump(
    path: str | Path,
    ops: Mapping[str, Op],
    op: Op | None = None,
    settings: Mapping[str, Any] | None = None,
    renames: Mapping[str, str] | None = None,
    max_gib: float = MAX_GIB,
) -> Subject:
    values, renames = load_dump(path, max_gib), renames or {}
    try:
        if missing := [old for old in renames if old not in values]:
            raise BadInput(f"--rename {missing[0]}: the dump has no such entry")
        values = {name: x for name, x in values.items() if name not in renames} | {
            new: values[old] for old, new in renames.items()
        }
        return recognise(values | dict(settings or {}), ops, op, tuple(settings or ()))
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error


def as_regression(subject: Subject, name: str) -> Op:
    """The dump's op, with the dump as its only case."""
    return dataclasses.replace(subject.op, cases=[dataclasses.replace(subject.case(name), checks=("determinism",))])
