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
from torch.utils._python_dispatch import _disable_current_modes

from ..calls import Args, Kwargs
from ..finiteness import extremes, floats_in
from ..origin import Phase
from ..transforms import in_backward, is_real_call
from .flags import finiteness_flags, norm
from .interception import Proceed, never_compiled


class Place(NamedTuple):
    """One call of a module, inside one call of the model."""

    module: str
    call_number: int  # from 0


class Crossing(NamedTuple):
    """A tensor at a boundary."""

    maker: Place | None  # None is the code outside the model.
    kind: Literal["output", "input", "gradient"]
    extremes: tuple[Tensor, Tensor]  # Without a norm, they are exact only where the tensor is not finite.
    readers: list[Place]  # the calls that take it as their first tensor, or as the result of a call of theirs
    size: int  # its elements
    norm: Tensor | None


class Fault(NamedTuple):
    """Where the first bad value was made."""

    place: Place | None  # None is the code outside the model.
    phase: Phase
    is_nan: bool
    position: int  # among the crossings


class _Seen(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int
    crossing: Crossing


class Probe:
    """Records each tensor that crosses a module's boundary, in one call of the model and in that call's backward."""

    def __init__(self, names: Mapping[nn.Module, str], with_norms: bool = False) -> None:
        self._names, self._with_norms = names, with_norms
        self._maker_key = f"kerntwin {id(names)}"  # Under this key, a node of autograd's graph holds its maker.
        self._crossings: list[Crossing] = []
        self._open_calls: list[Place] = []
        self._call_counts: Counter[str] = Counter()
        self._callers: dict[str, Place | None] = {}
        self._seen: dict[int, _Seen] = {}  # by the tensor's id

    @property
    def count(self) -> int:
        """How many crossings there are to take."""
        return len(self._crossings)

    def take_crossings(self) -> list[Crossing]:
        """Give the crossings since the last time that they were taken."""
        crossings, self._crossings, self._seen = self._crossings, [], {}
        return crossings

    @never_compiled
    def intercept(self, proceed: Proceed, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        depth = len(self._open_calls)
        try:
            place = self._enter(module, args, kwargs)
            result = proceed(module, args, kwargs)
        finally:
            del self._open_calls[depth:]
        if place is not None:
            self._leave(place, result)
        return result

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Place | None:
        name = self._names.get(module)
        if name is None or not is_real_call():
            return None
        if self._open_calls or not in_backward():  # Checkpointing calls a module again, and not its caller.
            self._callers[name] = self._open_calls[-1] if self._open_calls else None
        caller, place = self._callers.get(name), Place(name, self._call_counts[name])
        inputs = floats_in((args, kwargs))
        crossings = [self._cross(x, caller, "input") for x in inputs]
        if crossings:
            crossings[0].readers.append(place)
        self._claim_nodes(inputs, caller)
        self._call_counts[name] += 1
        self._open_calls.append(place)
        return place

    @torch.compiler.disable
    def _leave(self, place: Place, result: object) -> None:
        outputs = floats_in(result)
        for x in outputs:
            self._cross(x, place, "output").readers.extend(self._open_calls[-1:])
        self._claim_nodes(outputs, place)

    def _cross(self, x: Tensor, maker: Place | None, kind: Literal["output", "input"]) -> Crossing:
        """Record a crossing. An input that has crossed before, and has not changed since, is not read again."""
        version = -1 if x.is_inference() else x._version
        seen = self._seen.get(id(x))
        if kind == "input" and seen is not None and seen.tensor() is x and seen.version == version:
            return seen.crossing
        crossing = self._measure(x, maker, kind)
        self._seen[id(x)] = _Seen(weakref.ref(x), version, crossing)
        return crossing

    def _measure(self, x: Tensor, maker: Place | None, kind: Literal["output", "input", "gradient"]) -> Crossing:
        with _disable_current_modes():  # Selective checkpointing must see the same ops in both runs of its code.
            if self._with_norms:
                crossing = Crossing(maker, kind, extremes(x), [], x.numel(), norm(x))
            else:
                crossing = Crossing(maker, kind, finiteness_flags(x), [], x.numel(), None)
        self._crossings.append(crossing)
        return crossing

    def _claim_nodes(self, tensors: Sequence[Tensor], maker: Place | None) -> None:
        """Give `maker` the nodes behind these tensors that have no maker yet, and hook the edges that leave them."""
        waiting: list[Any] = [x.grad_fn for x in tensors if x.grad_fn is not None]  # torch's stubs lack `metadata`.
        while waiting:
            node = waiting.pop()
            if self._maker_key in node.metadata:
                continue
            node.metadata[self._maker_key] = maker
            if maker is None:
                continue
            leaving = []
            for edge, (target, _) in enumerate(node.next_functions):
                if target is None:
                    continue
                if hasattr(target, "variable") or target.metadata.get(self._maker_key, maker) != maker:
                    leaving.append(edge)
                else:
                    waiting.append(target)
            if leaving:
                node.register_hook(functools.partial(self._cross_backward, maker, leaving))

    def _cross_backward(
        self, maker: Place, edges: list[int], gradients: Sequence[Tensor | None], cotangents: object
    ) -> None:
        for x in floats_in([gradients[edge] for edge in edges]):
            self._measure(x, maker, "gradient")


def scalars_of(crossings: Sequence[Crossing]) -> list[Tensor]:
    """List the least and the greatest value of each crossing. The functions below take their values as `flags`."""
    return [end for crossing in crossings for end in crossing.extremes]


def with_minus_infinity(crossings: Sequence[Crossing], flags: np.ndarray) -> list[Crossing]:
    """List the crossings of the forward that have -inf and are no mere mask, whose greatest value would be 0."""
    found = []
    for crossing, (least, greatest) in zip(crossings, flags.reshape(-1, 2), strict=False):
        is_made_here = crossing.maker and (crossing.kind == "output" or crossing.readers)
        if least == -math.inf and greatest != 0 and is_made_here:
            found.append(crossing)
    return found


def first_fault(
    crossings: Sequence[Crossing], flags: np.ndarray, masking: Collection[str], bad_loss: bool = False
) -> Fault | None:
    """Find the first crossing that is not finite.

    In a forward, -inf counts only once it leads to trouble: in a call that reads it, or with `bad_loss`, outside the
    model. It never counts for the modules in `masking`, which have made -inf in steps that went well.
    """
    least, greatest = flags.reshape(-1, 2).T
    is_gradient = np.array([crossing.kind == "gradient" for crossing in crossings], dtype=bool)
    bad = np.flatnonzero(~(greatest < math.inf) | (is_gradient & (least == -math.inf)))
    first, fault = len(crossings), None
    if len(bad):
        first = int(bad[0])
        phase: Phase = "backward" if is_gradient[first] else "forward"
        fault = Fault(crossings[first].maker, phase, math.isnan(greatest[first]), first)
    suspects = [x for x in with_minus_infinity(crossings[:first], flags) if x.maker and x.maker.module not in masking]
    is_bad_outside = bad_loss and (fault is None or fault.phase == "backward")
    if any((is_bad_outside and not x.readers) or (fault and fault.place in x.readers) for x in suspects):
        return Fault(suspects[0].maker, "forward", False, next(i for i, x in enumerate(crossings) if x is suspects[0]))
    return fault
