"""The launches of the backward: down, the activation, gate and up, and the sum over slots.

Each gradient has one writer and a fixed order of summation, so the bits repeat. Nothing that was saved is changed.
"""

from collections.abc import Collection, Sequence

import torch

from ..buffers import Array
from ..launch import ceil_div
from .combine import combine
from .forward import Saved
from .grouped import Grouped, Rows, new_low
from .operands import Operands, Projection
from .sums import Term, activation_back, outer
from .trace import Trace


class _Gradients(dict[str, Array]):
    def __init__(self, x: Operands, wanted: Collection[str]) -> None:
        self._x, self._wanted = x, wanted

    def new(self, name: str) -> Array:
        like = getattr(self._x, name)
        self[name] = like.new_empty(like.shape)
        return self[name]

    def term(self, name: str, low: Array) -> Term | None:
        """A weight's gradient, with the axis that `low` [P, channels] does not have first. None if it is unwanted."""
        if name not in self._wanted:
            return None
        out = self.new(name)
        return Term(low, out if name.endswith("_b") or name == "down_proj" else out.mT)


def _input_gradient(
    grouped: Grouped,
    rows: Rows,
    projections: Sequence[Projection],
    lows: Sequence[Array],
    out: Array,
    trace: Trace | None,
) -> None:
    """The rows by pair are k times the size of the result, so they are made and summed for some columns at a time."""
    P, H, tiling = grouped.ids.numel(), out.shape[1], grouped.tiling
    width = tiling.columns * ceil_div(H, tiling.columns * tiling.parts)
    parts = []
    for first in range(0, H, width):
        part = slice(first, min(first + width, H))
        per_pair = lows[0].new_empty((P, part.stop - first))
        own = [p.columns(part) for p in projections]
        grouped.project(rows, own, lows, per_pair, by_pair=True, lows_ready=first > 0)
        combine(per_pair, grouped.ids, None, grouped.E, out[:, part])
        parts.append(per_pair)
    if trace is not None:
        trace.by_pair("dslots", *parts)


def _weigh(rows: torch.Tensor, weights: torch.Tensor, out: torch.Tensor) -> None:
    torch.mul(rows, weights, out=out)


def _add_up(shares: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(shares.sum(0).view(out.shape))


def backward(
    x: Operands, alphas: Sequence[float], saved: Saved, dy: Array, wanted: Collection[str], trace: Trace | None = None
) -> dict[str, Array]:
    """The gradients of the operands that are named in `wanted`: dense, and in their operands' dtypes."""
    P, I = x.expert_ids.numel(), x.gate_proj.shape[1]
    found = _Gradients(x, wanted)
    if P == 0:
        for name in wanted:
            dy.plan.clear(found.new(name))
        return dict(found)
    grouped = Grouped(x)
    gate, up, down = (p.transposed() for p in x.projections(alphas))
    lows = [new_low(x, p.rank) for p in (gate, up, down)]
    d = dy.new_empty((2, P, I), dtype=x.inner_dtype)  # ends as the gradients of gate and of up
    grouped.project(grouped.by_token(dy), [down], lows[2:], d[0])
    if "down_lora_b" in wanted:
        dy.plan.call(_weigh, saved.down_low, grouped.routing.weights[:, None], weighted := new_low(x, down.rank))
        outer(grouped, dy, found.term("down_lora_b", weighted))
    if trace is not None:
        trace.by_place(grouped.routing, dhidden=d[0])

    weighted_hidden = d.new_empty((P, I)) if "down_proj" in wanted else None
    sides = {"gate_lora_b": saved.gate_low, "up_lora_b": saved.up_low, "down_lora_a": lows[2]}
    terms = [found.term(name, low) for name, low in sides.items()]
    shares = activation_back(grouped, saved.gate_up, d, weighted_hidden, terms)
    if "weights" in wanted:
        dy.plan.call(_add_up, shares, found.new("weights"))
    if weighted_hidden is not None:
        outer(grouped, dy, found.term("down_proj", weighted_hidden))
    if trace is not None:
        trace.by_place(grouped.routing, dgate=d[0], dup=d[1])

    if "input_data" in wanted:
        _input_gradient(grouped, grouped.by_place(d), [gate, up], lows[:2], found.new("input_data"), trace)
    elif "gate_lora_a" in wanted or "up_lora_a" in wanted:
        grouped.low_rank(grouped.by_place(d), [gate, up], lows[:2])
    outer(grouped, x.input_data, found.term("gate_proj", d[0]))
    outer(grouped, x.input_data, found.term("up_proj", d[1]))
    outer(grouped, x.input_data, found.term("gate_lora_a", lows[0]), found.term("up_lora_a", lows[1]))
    return dict(found)
