"""Listening to the gradients that enter and leave one call, without changing them or the order of their sums."""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from .finiteness import has_values, is_finite
from .tensors import Data, map_tensors

Key = TypeVar("Key", bound=Hashable)


class _Tap(torch.autograd.Function):
    """The same memory, under a node of its own. Unlike a hook on a view, it survives an in-place op on the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, listen: Callable[[Tensor], None]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.listen = listen
        return x.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (gradient,) = gradients
        if gradient is not None and has_values(gradient):
            ctx.listen(gradient.detach())
        return gradient, None


def tapped(data: Data, tensors: Sequence[Tensor | None], listen: Callable[[int, Tensor], None]) -> Data:
    """Give `data` with a tap on each of its `tensors` that requires a gradient.

    `listen` gets a tensor's first position in `tensors`, and the part of its gradient that comes through the tap.
    """
    taps: dict[int, Tensor] = {}
    for position, x in enumerate(tensors):
        if x is not None and x.requires_grad and torch.is_grad_enabled() and id(x) not in taps:
            taps[id(x)] = _Tap.apply(x, functools.partial(listen, position))
    return map_tensors(lambda x: taps.get(id(x), x), data) if taps else data


def after_backward(callback: Callable[[], None]) -> None:
    """Have autograd call this when the running backward has ended. If the backward raises, it is never called."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class LeavingGradients(Generic[Key]):
    """The gradients that one call's backward gives to some tensors, such as its inputs and its parameters.

    A tap on each input would hand the call other objects than its caller passed. So this hooks the edges of autograd's
    graph that lead from the call's own nodes to those tensors. Make it just before the call, and `attach` it after.
    """

    def __init__(self, tensors: Mapping[Key, Tensor], listen: Callable[[Key, Tensor], None]) -> None:
        self._listen = listen
        self._keys: dict[tuple[Node | None, int], Key] = {}  # by edge
        for key, x in tensors.items():
            if x.requires_grad and torch.is_grad_enabled() and has_values(x):
                edge = get_gradient_edge(x)
                self._keys.setdefault((edge.node, edge.output_nr), key)
        self._first_node = torch.autograd._get_sequence_nr()
        self._edge_counts: collections.Counter[Key] = collections.Counter()
        self._parts: dict[Key, list[Tensor | None]] = collections.defaultdict(list)

    def attach(self, outputs: Sequence[Tensor | None]) -> None:
        keys, self._keys = self._keys, {}  # The hooks hold this object, so it must not hold the graph.
        waiting = [x.grad_fn for x in outputs if x is not None and keys]
        seen = set()
        while waiting:
            node = waiting.pop()
            if node is None or node in seen or node._sequence_nr() < self._first_node:
                continue
            seen.add(node)
            for index, edge in enumerate(node.next_functions):
                key = keys.get(edge, keys.get(_before_cast(edge)))
                if key is None:
                    waiting.append(edge[0])
                else:
                    self._edge_counts[key] += 1
                    node.register_hook(functools.partial(self._add_part, key, index))

    def _add_part(self, key: Key, index: int, gradients: Sequence[Tensor | None], cotangents: object) -> None:
        part = gradients[index]
        if part is not None and not has_values(part):
            return
        self._parts[key].append(None if part is None else part.detach())
        if len(self._parts[key]) == self._edge_counts[key]:
            self._report(key)
        elif not is_finite(part):  # The other parts may never come, if they lie behind an output that is not used.
            after_backward(functools.partial(self._report, key))

    def _report(self, key: Key) -> None:
        if parts := [x for x in self._parts.pop(key, ()) if x is not None]:
            self._listen(key, functools.reduce(torch.add, parts))


def _before_cast(edge: tuple[Node | None, int]) -> tuple[Node | None, int]:
    """Look past a cast, since autocast shares one cast of a parameter among all the calls that use it."""
    node = edge[0]
    return node.next_functions[0] if node is not None and node.name() == "ToCopyBackward0" else edge
