"""A dump, recognised: its op, that op's arguments, and what else it recorded."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..declare import Case, Inputs, Op, OptimizerOp, Replay
from ..declare.calling import required
from ..errors import BadInput
from .entries import Entries, is_dense
from .index import Index
from .origin import ORIGIN, Origin
from .reading import MAX_GIB, read_dump
from .spellings import spellings


class Subject(NamedTuple):
    op: Op
    inputs: Inputs
    recorded: dict[str, Tensor]  # what the suspect kernel gave: outputs by name, and the gradient of x as "dx"
    cotangents: dict[str, Tensor]
    notes: list[str]
    unused: dict[str, Any]  # by path
    summed: set[str]  # recorded gradients that have no budget, since the op gets their input broadcast
    unnamed: dict[str, Tensor]  # the unused tensors, by path, of which nothing says what they are
    lay_out: Callable[[str, Tensor], Tensor]  # takes a tensor from the dump's layout of the named one to the op's

    @property
    def replay(self) -> Replay:
        return self.op.replay or Replay()

    def case(self, name: str) -> Case:
        floats = [x.dtype for x in self.inputs.values() if isinstance(x, Tensor) and x.is_floating_point()]
        if not floats:
            raise BadInput(f"{name}: expected a tensor of floats among the arguments of {self.op.name}")
        changes = self.replay.case(self.inputs)
        tensors = {name: x for name, x in self.inputs.items() if isinstance(x, Tensor) and name in self.op.axes}
        axes = {**self.op.axes, **changes.get("axes", {})}
        if any(x.ndim != len(axes[name]) for name, x in tensors.items()):  # say, with a batch axis in front
            changes |= {"axes": dict.fromkeys(self.op.axes, ())}
        return Case(
            name,
            lambda draw: self.inputs,
            floats[0],
            checks=(),
            gradients=bool(self.cotangents),
            cotangents=self.cotangents,
            **changes,
        )

    def entries(self, op: str) -> dict[str, Any]:
        """For a dump of it. `op` is the op's name on a command line."""
        recorded = {"output" if name == self.op.outputs[0] else name: x for name, x in self.recorded.items()}
        return {"op": op, **self.inputs, **recorded, **{f"d{name}": x for name, x in self.cotangents.items()}}


def needs(op: Op) -> tuple[str, ...]:
    return op.replay.needs if op.replay and op.replay.needs else required(op.reference)


def _spellings(op: Op) -> dict[str, list[str]]:
    """Positions are those of our own kernel. For anyone else's op, only the reference's order is known."""
    replay = op.replay or Replay()
    parameters = inspect.signature(op.kernel if op.replay else op.reference).parameters.values()
    named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name != "out"]
    return {} if isinstance(op, OptimizerOp) else spellings(named, op.outputs, replay.aliases)


def likeliest(values: Mapping[str, Any], ops: Mapping[str, Op]) -> list[tuple[Op, float]]:
    """The ops that the dump may be of, best first, each with the share of its needs that are there."""
    if isinstance(name := values.get("op"), str) and name in ops:
        return [(ops[name], 1)]
    found = []
    for op in reversed([op for op in ops.values() if op.replay]):  # Of two with equal arguments, the later does more.
        index = Index(values, _spellings(op), needs(op))
        present = {name: paths for name in needs(op) if (paths := index.candidates(name))}
        named = sum(paths[0].rpartition(".")[2].lower() == name.lower() for name, paths in present.items())
        if named or 2 * len(present) > len(needs(op)):
            found.append(((len(present), len(present) == len(needs(op)), named), op, len(present) / len(needs(op))))
    return [(op, share) for _, op, share in sorted(found, key=lambda each: each[0], reverse=True)]


def the_op(values: Mapping[str, Any], ops: Mapping[str, Op]) -> Op:
    if isinstance(name := values.get("op"), str) and ":" in name:
        raise BadInput(
            f"it is of the op {name}, and a dump is never trusted to import code. If you do, add --op {name}"
        )
    if not (found := likeliest(values, ops)):
        names = [name for name in values if name not in ("op", "kerntwin_dump")]
        shown = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
        how = "Use --rename OLD=NEW, or --op MODULE:NAME for an op of your own."
        raise BadInput(f"no op has arguments named like its entries ({shown or 'none'}). {how}")
    return found[0][0]


def _any_op_arguments(op: Op, entries: Entries) -> tuple[Op, Inputs]:
    inputs: Inputs = {}
    for name in inspect.signature(op.reference).parameters:
        if entries.is_none(name):
            inputs[name] = None
        elif name in entries or name in needs(op):
            x, declared = entries.raw(name), name in (*op.axes, *op.static, *op.differentiable)
            as_it_is = isinstance(x, int | float | str) or (isinstance(x, tuple) and not declared)
            inputs[name] = x if as_it_is else entries.tensor(name)
    return op, {name: x for name, x in inputs.items() if x is not None or name in needs(op)}


def _by_position(values: Mapping[str, Any], op: Op) -> dict[str, Any]:
    """A captured kernel may call its arguments otherwise than the reference does. An op passes them by position."""
    origin = Origin.of(values)
    pairs = dict(zip(origin.positional, required(op.reference), strict=False)) if origin and not op.replay else {}
    pairs |= {f"d{theirs}": f"d{ours}" for theirs, ours in pairs.items()}
    return {pairs.get(path, path): x for path, x in values.items()}


def recognise(
    values: Mapping[str, Any], ops: Mapping[str, Op], op: Op | None = None, must_use: Collection[str] = ()
) -> Subject:
    op, origin = op or the_op(values, ops), Origin.of(values)
    values = {path: x for path, x in _by_position(values, op).items() if path.partition(".")[0] != ORIGIN}
    entries = Entries(values, _spellings(op), needs(op))
    entries.used |= {"op", "kerntwin_dump"}
    try:
        op, inputs = (op.replay.arguments if op.replay and op.replay.arguments else _any_op_arguments)(op, entries)
    except (TypeError, ValueError) as error:  # the op's own checks of shapes and dtypes
        raise BadInput(str(error)) from error
    results = [*op.outputs, *(f"d{name}" for name in op.differentiable if inputs.get(name) is not None)]
    recorded = {name: entries.tensor(name) for name in results if name in entries}
    summed = {f"d{name}" for name in entries.widened}
    if op.outputs[0] not in recorded and isinstance(values.get("output"), Tensor) and "output" not in inputs:
        recorded[op.outputs[0]] = entries.tensor("output")
    cotangents = {
        name: entries.tensor(f"d{name}") for name in op.outputs if op.differentiable and f"d{name}" in entries
    }
    if unused := [name for name in must_use if name not in entries.used and values[name] is not None]:
        raise BadInput(f"--set {unused[0]}: {op.name} has no such argument")
    unused_entries = entries.unused()
    scales = [path for path, x in unused_entries.items() if "scale" in path.lower() and isinstance(x, Tensor | float)]
    if entries.unscaled and scales:
        x = next((x for x in entries.unscaled if scales[0].startswith(x)), entries.unscaled[0])
        how = f"If it is to be multiplied by {scales[0]}, add --rename {scales[0]}={x}_scale_inv."
        raise BadInput(f"{x} is fp8, and it is not known how the scales {', '.join(scales[:6])} apply. {how}")
    unnamed = {path: x for path, x in unused_entries.items() if is_dense(x) and x.numel()}
    if origin:
        unnamed = {path: x for path, x in unnamed.items() if not origin.accounts_for(path)}
    return Subject(op, inputs, recorded, cotangents, entries.notes, unused_entries, summed, unnamed, entries.lay_out)


def _moved(path: str, old: str, new: str) -> str:
    return (new + path.removeprefix(old)).lstrip(".") if f"{path}.".startswith(f"{old}.") else path


def edited(
    values: Mapping[str, Any], renames: Mapping[str, str], settings: Mapping[str, Any], under: str | None = None
) -> dict[str, Any]:
    """The entries after --under, --rename and --set."""
    if under:
        inside = {_moved(path, under, ""): x for path, x in values.items() if path.startswith(f"{under}.")}
        if not inside:
            raise BadInput(f"--under {under}: the dump has no such group")
        values = {path: x for path, x in values.items() if not (isinstance(x, Mapping) or "." in path)} | inside
    olds = {}
    for old, new in renames.items():
        found = [old] if old in values else [path for path in values if path.endswith(f".{old}")]
        if len(found) != 1:
            raise BadInput(f"--rename {old}: the dump has {' and '.join(found[:4]) or 'no such entry'}")
        olds[found[0]] = new
    kept: dict[str, Any] = {}
    renamed: dict[str, Any] = {}
    for path, x in values.items():
        if prefix := next((old for old in olds if f"{path}.".startswith(f"{old}.")), None):
            renamed[_moved(path, prefix, olds[prefix])] = x
        else:
            kept[path] = x
    return kept | renamed | dict(settings)


def open_dump(path: str | Path, ops: Mapping[str, Op], op: Op | None = None, max_gib: float = MAX_GIB) -> Subject:
    values = read_dump(path, max_gib)
    try:
        return recognise(values, ops, op)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error


def as_regression(subject: Subject, name: str) -> Op:
    """The dump's op, with the dump as its only case."""
    case = dataclasses.replace(subject.case(name), checks=("determinism",))
    return dataclasses.replace(subject.op, cases=[case], sharding=subject.op.only_sharded)
