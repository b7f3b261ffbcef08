"""Which module made the first bad value. It is the one whose own code ran just before that value crossed a boundary.

Forward, a boundary is the entry to a module or the exit from it. Backward, it is an edge of autograd's graph that
leaves the nodes of one call. Nothing is added to the graph, since that would change the order of a gradient's sum.
"""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..finiteness import extremes, floats_in
from ..origin import Phase
from .attaching import first_pre_hook


class Place(NamedTuple):
    module: str
    nth: int  # of that module's calls, from 0


class Crossing(NamedTuple):
    """A tensor at a boundary."""

    maker: Place | None  # None is the code outside the model.
    kind: Literal["output", "input", "gradient"]
    ends: tuple[Tensor, Tensor]
    feeds: list[Place]  # the calls that take it as their first tensor, or as the result of a call of theirs


class Fault(NamedTuple):
    place: Place | None
    phase: Phase
    is_nan: bool


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Probe:
    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.is_on = True
        self._crossings: list[Crossing] = []
        self._stack: list[Place] = []
        self._calls: Counter[str] = Counter()
        self._callers: dict[str, Place | None] = {}
        self._seen: dict[int, tuple[weakref.ref[Tensor], int, Crossing]] = {}
        self.handles = []
        for name, module in modules.items():
            enter, leave = functools.partial(self._enter, name), functools.partial(self._leave, name)
            self.handles.append(first_pre_hook(module, enter))
            self.handles.append(module.register_forward_hook(leave, always_call=True))

    def drain(self) -> list[Crossing]:
        crossings, self._crossings, self._seen = self._crossings, [], {}
        return crossings

    def _cross(self, x: Tensor, maker: Place | None, kind: Literal["output", "input"]) -> Crossing:
        """An input that has crossed before is not read again."""
        version, (alive, then, crossing) = -1 if x.is_inference() else x._version, self._seen.get(id(x), _UNSEEN)
        if kind == "output" or crossing is None or alive() is not x or then != version:
            self._crossings.append(crossing := Crossing(maker, kind, extremes(x), []))
            self._seen[id(x)] = weakref.ref(x), version, crossing
        return crossing

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not self.is_on:
            return
        if self._stack or not in_backward():  # Checkpointing calls a module again, and not its caller.
            self._callers[name] = self._stack[-1] if self._stack else None
        if not (self._stack or in_backward()):
            self._calls.clear()
        caller, place, inputs = self._callers.get(name), Place(name, self._calls[name]), floats_in((args, kwargs))
        for crossing in [self._cross(x, caller, "input") for x in inputs][:1]:
            crossing.feeds.append(place)
        self._claim(inputs, caller)
        self._calls[name] += 1
        self._stack.append(place)

    def _leave(self, name: str, module: nn.Module, args: Any, result: Any) -> None:
        if torch.compiler.is_compiling() or not (self.is_on and self._stack and self._stack[-1].module == name):
            return
        place, outputs = self._stack.pop(), floats_in(result)
        for x in outputs:
            self._cross(x, place, "output").feeds.extend(self._stack[-1:])
        self._claim(outputs, place)

    def _claim(self, tensors: Sequence[Tensor], maker: Place | None) -> None:
        """Give `maker` the nodes behind these tensors that have no owner yet, and flag the edges that leave them."""
        key, waiting = f"kerntwin {id(self)}", [x.grad_fn for x in tensors if x.grad_fn is not None]
        while waiting:
            node: Any = waiting.pop()  # torch's stubs take `metadata` for a method.
            if key in node.metadata:
                continue
            node.metadata[key], leaving = maker, []
            for edge, (target, _) in enumerate(node.next_functions if maker else ()):
                if target is not None and (hasattr(target, "variable") or target.metadata.get(key, maker) != maker):
                    leaving.append(edge)
                elif target is not None:
                    waiting.append(target)
            if leaving:
                node.register_hook(functools.partial(self._flag_gradients, maker, leaving))

    def _flag_gradients(self, maker: Place | None, edges: list[int], gradients: Any, cotangents: Any) -> None:
        for x in floats_in([gradients[edge] for edge in edges]) if self.is_on else ():
            self._crossings.append(Crossing(maker, "gradient", extremes(x), []))


_UNSEEN: tuple[Any, int, Any] = (None, 0, None)


def scalars_of(crossings: Sequence[Crossing]) -> list[Tensor]:
    return [end for crossing in crossings for end in crossing.ends]


def with_minus_infinity(crossings: Sequence[Crossing], values: np.ndarray) -> list[Crossing]:
    """Those on the way forward that have -inf and are no mere mask, whose other values would be at most 0."""
    pairs = zip(crossings, values.reshape(-1, 2), strict=False)
    found = [x for x, (low, high) in pairs if low == -math.inf and high != 0 and x.kind != "gradient"]
    return [x for x in found if x.maker and (x.kind == "output" or x.feeds)]


def first_fault(
    crossings: Sequence[Crossing], values: np.ndarray, masking: Collection[str], bad_loss: bool = False
) -> Fault | None:
    """`values` are those of `scalars_of(crossings)`. The modules in `masking` have made -inf in steps that went well.

    Forward, -inf counts only once it leads to trouble: in a call that it feeds, or with `bad_loss`, outside the model.
    """
    lows, highs = values.reshape(-1, 2).T
    backward = np.array([crossing.kind == "gradient" for crossing in crossings], dtype=bool)
    bad = np.flatnonzero(~(highs < math.inf) | (backward & (lows == -math.inf)))
    first = int(bad[0]) if len(bad) else len(crossings)
    fault = None
    if len(bad):
        fault = Fault(crossings[first].maker, "backward" if backward[first] else "forward", math.isnan(highs[first]))
    earlier = [x for x in with_minus_infinity(crossings[:first], values) if x.maker and x.maker.module not in masking]
    leaves_the_model = bad_loss and (not fault or fault.phase == "backward")
    if any((leaves_the_model and not x.feeds) or (fault and fault.place in x.feeds) for x in earlier):
        return Fault(earlier[0].maker, "forward", False)
    return fault
