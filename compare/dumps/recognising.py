"""Telling which op a dump is of, and reading it as a call of that op."""

import inspect
from collections.abc import Collection, Mapping
from pathlib import Path

from torch import Tensor

from ..declare import BaseOp, Inputs, Op, Replay, tree
from ..declare.calling import required
from ..declare.slots import gradient_label
from ..errors import BadInput
from .entries import Entries, is_dense
from .index import Index
from .nested import OwnOpReader, with_implied_groups
from .op_dump import OpDump
from .origin import ORIGIN, Origin
from .paths import Values, is_under, moved
from .reading import MAX_GIB, read_dump
from .spellings import spellings

_NOT_ARGUMENTS = ("op", "kerntwin_dump")


def open_dump(path: str | Path, ops: Mapping[str, BaseOp], op: BaseOp | None = None) -> OpDump:
    """Read a file as a call of `op`, or else of the one among `ops` that fits it."""
    values = read_dump(path, MAX_GIB)
    try:
        return recognise(values, op or choose_op(values, ops))
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error


def choose_op(values: Values, ops: Mapping[str, BaseOp]) -> BaseOp:
    """Give the op that the dump names, or else the one whose arguments fit its entries best."""
    if isinstance(name := values.get("op"), str) and ":" in name:
        raise BadInput(
            f"it is of the op {name}, and a dump is never trusted to import code. If you do, add --op {name}"
        )
    op, _ = likeliest_op(values, ops)
    if op is None:
        names = [name for name in values if name not in _NOT_ARGUMENTS]
        shown = ", ".join(names if len(names) <= 8 else [*names[:8], "..."])
        advice = "Use --rename OLD=NEW, or --op MODULE:NAME for an op of your own."
        raise BadInput(f"no op has arguments named like its entries ({shown or 'none'}). {advice}")
    return op


def likeliest_op(values: Values, ops: Mapping[str, BaseOp]) -> tuple[BaseOp | None, bool]:
    """Give the op that the dump is most likely of, and whether the dump has all that it needs."""
    if isinstance(name := values.get("op"), str) and name in ops:
        return ops[name], True
    best, best_score = None, (0, False, 0)
    for op in (op for op in ops.values() if op.replay):
        needs = _needs(op)
        index = Index(values, _spellings(op), needs)
        present = {name: paths[0] for name in needs if (paths := index.candidates(name))}
        by_own_name = sum(path.rpartition(".")[2].lower() == name.lower() for name, path in present.items())
        score = len(present), len(present) == len(needs), by_own_name
        # Of two ops with the same arguments, the later does more.
        if (by_own_name or 2 * len(present) > len(needs)) and score >= best_score:
            best, best_score = op, score
    return best, best_score[1]


def recognise(values: Values, declared: BaseOp, settings: Collection[str] = ()) -> OpDump:
    """Read the entries as a call of this op. `settings` are the entries from --set, which the op must use."""
    origin = Origin.of(values)
    values = {path: x for path, x in values.items() if not is_under(path, ORIGIN)}
    if declared.replay is None:
        values = with_implied_groups(_with_references_names(values, declared, origin))
    entries = Entries(values, _spellings(declared), _needs(declared))
    entries.used.update(_NOT_ARGUMENTS)
    op, inputs, outputs = _read_call(declared, values, entries, origin)

    differentiable = [path for path in tree.tensors_in(inputs) if tree.innermost(path, op.differentiable)]
    results = [*outputs, *map(gradient_label, differentiable)]
    recorded = {label: entries.tensor(label) for label in results if label in entries}
    if outputs[0] not in recorded and isinstance(values.get("output"), Tensor) and "output" not in inputs:
        recorded[outputs[0]] = entries.tensor("output")
    cotangents = {
        path: entries.tensor(gradient_label(path))
        for path in outputs
        if op.differentiable and gradient_label(path) in entries
    }

    for name in settings:
        if values[name] is not None and entries.used.isdisjoint(tree.branches(name)):
            raise BadInput(f"--set {name}: {op.name} has no such argument")
    unused = entries.unused()
    _refuse_unknown_scales(entries.unscaled, unused)
    unnamed = {path: x for path, x in unused.items() if is_dense(x) and x.numel()}
    if origin:
        unnamed = {path: x for path, x in unnamed.items() if not origin.accounts_for(path)}
    summed = set(map(gradient_label, entries.widened))
    return OpDump(op, inputs, recorded, cotangents, entries.notes, unused, unnamed, summed, entries.lay_out)


def _read_call(
    declared: BaseOp, values: Values, entries: Entries, origin: Origin | None
) -> tuple[Op, Inputs, list[str]]:
    """Give the op to run, its arguments, and the paths of its outputs."""
    try:
        if declared.replay and declared.replay.arguments:
            op, inputs = declared.replay.arguments(declared, entries)
            return op, inputs, list(op.outputs)
        if not isinstance(declared, Op):
            raise BadInput(f"{declared.name} is an optimizer, and has no reader of dumps. Replay it without --op.")
        reader = OwnOpReader(declared, values, entries)
        inputs = reader.arguments()
        return declared, inputs, reader.output_paths(inputs, origin)
    except (TypeError, ValueError) as error:  # These come from the op's own checks of shapes and dtypes.
        raise BadInput(str(error)) from error


def _needs(op: BaseOp) -> tuple[str, ...]:
    return op.replay.needs if op.replay and op.replay.needs else required(op.reference)


def _spellings(op: BaseOp) -> dict[str, list[str]]:
    """Positions are those of our own kernel. For anyone else's op, only the reference's order is known."""
    if not isinstance(op, Op):
        return {}
    parameters = inspect.signature(op.kernel if op.replay else op.reference).parameters.values()
    named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name != "out"]
    return spellings(named, op.outputs, (op.replay or Replay()).aliases)


def _with_references_names(values: Values, op: BaseOp, origin: Origin | None) -> Values:
    """A captured kernel may name its arguments otherwise than the reference does. An op passes them by position."""
    if origin is None:
        return values
    new_names = dict(zip(origin.positional, required(op.reference), strict=False))
    return moved(values, new_names | {gradient_label(old): gradient_label(new) for old, new in new_names.items()})


def _refuse_unknown_scales(unscaled: list[str], unused: Mapping[str, object]) -> None:
    """Libraries differ on whether an fp8 tensor is multiplied by its scale or divided."""
    scales = [path for path, x in unused.items() if "scale" in path.lower() and isinstance(x, Tensor | float)]
    if unscaled and scales:
        x = next((x for x in unscaled if scales[0].startswith(x)), unscaled[0])
        advice = f"If it is to be multiplied by {scales[0]}, add --rename {scales[0]}={x}_scale_inv."
        raise BadInput(f"{x} is fp8, and it is not known how the scales {', '.join(scales[:6])} apply. {advice}")
