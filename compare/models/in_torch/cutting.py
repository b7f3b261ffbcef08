"""From the steps that were recorded of a part to its function."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...budget import aten
from ...budget.aten.nodes import Node, needed
from ...budget.aten.recording import refuse_own_backwards
from ...budget.aten.spelling import respell
from ...harness.poison import same_bits
from ..calls import ModuleCall
from ..masks import is_mask
from ..parts import Function, Part, Port, has_the_same_values
from ..values import as_real
from ..weights import Role
from .recording import PartMemory, PartRecorder

_SAMPLED = 4096  # elements of each result, on which the translation is held to torch
_MOVES = ("read", "clone", "cast")


class Made(NamedTuple):
    """One result of a part."""

    port: Port
    node: Node
    samples: tuple[Tensor, Tensor] | None  # In fp64, and as it was returned. None if it is an unchanged input.


def _sample(x: Tensor) -> Tensor:
    return x.flatten()[:: x.numel() // _SAMPLED | 1].to("cpu", copy=True)


@dataclass
class OpenPart:
    """A part while it is recorded."""

    call: ModuleCall
    memory: PartMemory
    made: list[Made] = field(default_factory=list)
    lost_gradients: str = ""
    masks: dict[str, Tensor] = field(default_factory=dict)
    overwritten: list[tuple[ModuleCall, str, Node]] = field(default_factory=list)  # by children, in the model alone
    remarks: list[str] = field(default_factory=list)

    def add_result(self, recorder: PartRecorder, x: Tensor, port: Port) -> None:
        if self.memory.lost:
            return
        port.is_trained = x.requires_grad and torch.is_grad_enabled()
        if node := self.memory.unchanged_input(x):
            self.made.append(Made(port, node, None))
            return
        try:
            refuse_own_backwards([x])
        except aten.Untranslatable as error:
            self.lost_gradients = str(error)
        real = as_real(x.detach())
        node = recorder.node_for_autograd(real, port.is_trained)
        self.made.append(Made(port, node, (_sample(self.memory.exact(real)), _sample(real))))


def _before_moves(node: Node) -> Node:
    while node.op in _MOVES:
        node = node.args[0]
    return node


def _in_need_of_judging(made: list[Made], ports: Mapping[Node, Port], nodes: list[Node]) -> list[Made]:
    """Leave out each input that the model hands on as the reference does, unless its gradient is a sum."""
    read = set(needed(nodes, [each.node for each in made if each.samples]))
    ways_back = Counter(each.node for each in made if each.port.cotangent is not None)

    def is_plain(port: Port, node: Node) -> bool:
        given = ports[node]
        if not has_the_same_values(given, port) or (port.is_trained and port.seen and not port.seen.requires_grad):
            return False
        if port.cotangent is None:
            return True
        only_way = node not in read and ways_back[node] == 1
        return only_way and given.gradient is not None and same_bits(given.gradient, port.cotangent)

    plain = [not each.samples and is_plain(each.port, each.node) for each in made]
    kept = {each.node for each, is_left_out in zip(made, plain, strict=True) if not is_left_out}
    return [
        each
        for each, is_left_out in zip(made, plain, strict=True)
        if not is_left_out or (each.node in kept and each.port.cotangent is not None)
    ]


def _tables(nodes: list[Node], ports: Mapping[Node, Port]) -> frozenset[str]:
    """Two spellings of one formula differ in fp64 if only one of them holds a constant in 16 bits."""
    found = set()
    for node in nodes:
        if node.dtype not in (torch.bfloat16, torch.float16):
            continue
        if node.op == "constant" and not is_mask(torch.from_numpy(node.args[0].array)):
            found.add(repr(node.args[0]))
        elif node.op == "full" and abs(node.args[0]) < 1e3 and node.args[0] != round(node.args[0]):
            found.add(repr(node.args[0]))
        elif node.op == "input" and (weight := ports[node].weight) and not weight.source:
            found.add(weight.name)
        elif node.op == "input" and weight and weight.role is Role.TABLE:
            found.add(repr((weight.value.numel(), float(weight.value.double().abs().sum()))))
    return frozenset(found)


def _without_casts(steps: aten.Steps) -> Function:
    copies: dict[Node, Node] = {}
    for node in steps.nodes:
        args, kwargs = node.with_values(lambda x: copies.get(x, x))
        copies[node] = replace(node, args=(*args[:2], False) if node.op == "cast" else tuple(args), kwargs=kwargs)
    return aten.as_jax(aten.Steps.of([*copies.values()], {name: copies[x] for name, x in steps.results.items()}))


def _disagrees(recording: aten.Recording, number: int, truth: Tensor) -> bool:
    return str(number) in recording.exact and recording.disagrees(str(number), _sample(truth))


def finished(recorded: OpenPart, members: list[ModuleCall]) -> Part:
    """Return the part. Its inputs are numbered in the order of their first use, so that like parts are equal."""
    memory = recorded.memory
    part = Part(members, lost=memory.lost, masks=recorded.masks, remarks=recorded.remarks)
    if memory.lost:
        return part
    made = _in_need_of_judging(recorded.made, memory.ports, memory.nodes)
    results = [each.node for each in made]
    for child, path, node in recorded.overwritten:
        if _before_moves(node) in needed(memory.nodes, [x.node for x in made if x.port.time > child.made.time]):
            part.overwritten.append((child, path))
    used, taken = set(needed(memory.nodes, results)), set(needed(memory.nodes, memory.took))
    shown = {_before_moves(node): each.port for each, node in zip(made, results, strict=True)}
    for choice in memory.choices:
        if choice.node in shown:
            shown[choice.node].is_a_set = choice.is_a_topk
        elif choice.node in taken or choice.node in used or choice.node.args[0] in used:
            results.append(choice.node)
            part.choices.append(choice.ids)
        part.is_tied_to_choices |= choice.node in taken and not choice.is_the_truths

    respell(nodes := needed(memory.nodes, results))
    nodes = sorted(needed(nodes, results), key=lambda node: node.op != "input")
    for node in nodes:
        if node.op == "input":
            node.args = (str(len(part.inputs)),)
            part.inputs.append(memory.ports[node])
    steps = aten.Steps.of(nodes, {str(number): node for number, node in enumerate(results)})
    part.function, part.results = aten.as_jax(steps), [each.port for each in made]
    part.without_casts = functools.partial(_without_casts, steps)
    handed_on = [each.node for each in recorded.made if not each.samples]
    part.uses = [seen for node in (*nodes, *handed_on) if node in memory.ports and (seen := memory.ports[node].seen)]
    part.tables, part.lost_gradients = _tables(nodes, memory.ports), recorded.lost_gradients
    part.is_random = any(node.is_random for node in (*results, *memory.took))
    part.has_convolutions = any(node.op == "convolution" for node in nodes)
    if all(choice.is_the_truths for choice in memory.choices):
        samples = {str(number): each.samples for number, each in enumerate(made) if each.samples}
        exact, returned = ({key: pair[side] for key, pair in samples.items()} for side in (0, 1))
        part.disagrees = functools.partial(_disagrees, aten.Recording(steps, exact, returned, frozenset(), False))
    return part
