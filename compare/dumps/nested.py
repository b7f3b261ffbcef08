"""Reading the dump of a user's op, whose arguments and results may be nested.

A **group** is an entry that holds others, such as a dict. When a group is one argument or one result, the index closes
it, so that the weight `params.o` is not taken for an output.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..declare import Case, Inputs, Op, tree
from ..declare.calling import Results, WrongResults, required
from ..declare.drawn import DrawnCall
from ..declare.slots import gradient_label
from .entries import Entries
from .op_dump import working_dtype
from .origin import Origin
from .paths import Values, as_tensor_or_scalar, is_under, members
from .pickles import Skipped
from .storing import record_classes, restored


def with_implied_groups(values: Values) -> Values:
    """Add the groups that dotted names imply, as `layers.0.w` implies a list `layers`. safetensors has only these."""
    implied: dict[str, dict[str, object]] = {}
    for path in values:
        child, *groups = tree.branches(path)
        if any(group in values for group in groups):
            continue
        for group in groups:
            implied.setdefault(group, {})[child.rpartition(".")[2]] = None
            child = group
    complete = dict(values)
    for group in sorted(implied, key=len, reverse=True):  # A group comes after those inside it.
        inside = {key: complete[f"{group}.{key}"] for key in implied[group]}
        indices = [str(i) for i in range(len(inside))]
        complete[group] = [inside[i] for i in indices] if inside.keys() == set(indices) else inside
    return complete


class OwnOpReader:
    """Reads the arguments of an op that has no `Replay` of its own, and finds where its nested results lie."""

    def __init__(self, op: Op, values: Values, entries: Entries) -> None:
        self._op, self._values, self._entries = op, values, entries

    def arguments(self) -> Inputs:
        op, entries = self._op, self._entries
        names, needs = list(inspect.signature(op.reference).parameters), required(op.reference)
        groups = {}
        for name in names:
            if (path := self._close_group(name)) is not None:
                groups[name] = path
        gradient_groups = {name: self._close_group(gradient_label(name)) for name in groups}
        for name in op.outputs:
            self._close_group(name)
            self._close_group(gradient_label(name))

        inputs: Inputs = {}
        for name in names:
            if name in groups:
                inputs[name] = self._group_argument(name, groups[name], gradient_groups[name])
            elif entries.is_none(name):
                inputs[name] = None
            elif name in entries or name in needs:
                inputs[name] = self._single_argument(name)
        entries.index.closed = {*groups.values(), *filter(None, gradient_groups.values())}
        return {name: x for name, x in inputs.items() if x is not None or name in needs}

    def output_paths(self, inputs: Inputs, origin: Origin | None) -> list[str]:
        """Give the path of each of the op's outputs. For nested ones, also settle which entry each is."""
        op, index = self._op, self._entries.index
        groups = {name: self._group(name) for name in (*op.outputs, *map(gradient_label, op.outputs))}
        has_several = origin is not None and len(origin.outputs) > len(op.outputs)
        if not (has_several or any(groups.values())):
            return list(op.outputs)
        results = _traced_results(op, inputs)
        if not any("." in path for path in results.slots) and origin is None:
            return list(op.outputs)
        index.closed |= set(filter(None, groups.values()))
        if origin is not None:
            self._assign_captured(results, origin)
        else:
            self._assign_groups(results, groups)
        return list(results.slots)

    def _group(self, name: str) -> str | None:
        """Give the path of the entry with the best claim to a name, if that is a group."""
        found = self._entries.index.candidates(name, groups=True)
        if not found or not all(_is_group(self._values[path]) for path in found):
            return None
        return self._entries.index.paths(name, groups=True)[0]

    def _close_group(self, name: str) -> str | None:
        path = self._group(name)
        if path is not None:
            self._entries.index.closed.add(path)
        return path

    def _single_argument(self, name: str) -> object:
        op, x = self._op, self._entries.raw(name)
        is_declared = name in (*op.axes, *op.static, *op.differentiable)
        if isinstance(x, int | float | str) or (isinstance(x, tuple) and not is_declared):
            return x
        return self._entries.tensor(name)

    def _group_argument(self, name: str, group: str, gradient_group: str | None) -> object:
        def edited_value(path: str, saved: object) -> object:  # --set changes an entry, and not the group around it.
            x = as_tensor_or_scalar(self._values.get(path, saved))
            if isinstance(x, Tensor) and x.dtype == torch.float64:
                self._entries.note(f"{path} was converted from torch.float64 to torch.float32")
                return x.float()
            return x

        self._entries.used.add(group)
        if group != name:
            self._entries.note(f"{group} was read as {name}")
        classes = record_classes([self._op.kernel, self._op.reference])
        argument = restored(self._values[group], classes, edited_value, group)
        if gradient_group is not None:
            for path in self._paths_under(gradient_group):
                self._entries.index.assigned[gradient_label(name) + path.removeprefix(gradient_group)] = path
        return argument

    def _paths_under(self, group: str) -> list[str]:
        return [path for path in self._values if is_under(path, group) and path != group]

    def _tree_of_paths(self, path: str) -> object:
        """Give an entry with each of its leaves replaced by that leaf's own path."""
        return restored(self._values.get(path), {}, lambda at, x: x if x is None or _is_group(x) else at, path)

    def _assign_captured(self, results: Results, origin: Origin) -> None:
        """`capture` keeps what the kernel returned, so this is matched to the reference's results as a kernel's is."""
        if _is_group(self._values.get("output")):
            returned = self._tree_of_paths("output")
        else:
            returned = origin.outputs if len(origin.outputs) > 1 else "output"
        cotangents = dict(zip(origin.outputs, origin.cotangents, strict=False))
        for slot, path in _matched(results, returned).items():
            self._assign(slot, path)
            self._assign(gradient_label(slot), cotangents.get(path))

    def _assign_groups(self, results: Results, groups: Mapping[str, str | None]) -> None:
        """Match each output's group to that output, or else the first one's to all that the kernel returns."""
        for label in (str, gradient_label):
            trees = {name: self._tree_of_paths(group) for name in self._op.outputs if (group := groups[label(name)])}
            matched: dict[str, str] = {}
            for name, returned in trees.items():
                matched |= _matched(Results({name: results.nesting[name]}, results.slots), {name: returned})
            if self._op.outputs[0] in trees and not any(is_under(slot, self._op.outputs[0]) for slot in matched):
                matched |= _matched(results, trees[self._op.outputs[0]])
            for slot, path in matched.items():
                self._assign(label(slot), path)

    def _assign(self, label: str, path: str | None) -> None:
        if path is not None and path in self._values:
            self._entries.index.assigned[label] = path


def _is_group(x: object) -> bool:
    return isinstance(x, Mapping) or bool(members(x)) or (isinstance(x, Skipped) and isinstance(x.contents, Mapping))


def _matched(results: Results, tree_of_paths: Any) -> dict[str, str]:
    """Give the dump's path for each output. If they are nested in another way, its tensors stay unnamed."""
    try:
        return {slot: path for slot, path in results.read(tree_of_paths).items() if isinstance(path, str)}
    except WrongResults:
        return {}


def _traced_results(op: Op, inputs: Inputs) -> Results:
    """Only the reference knows how the op's results are nested."""
    from ..budget.oracle import Oracle  # It imports JAX, which reading a dump does not otherwise need.

    case = Case(
        "dump", lambda draw: inputs, working_dtype(op, inputs), gradients=False, axes=dict.fromkeys(op.axes, ())
    )
    return Oracle(DrawnCall(op, case, "cpu", 0), share=True).outputs
