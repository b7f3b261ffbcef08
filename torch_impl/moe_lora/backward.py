"""The launches of the backward: down, the activation, gate and up, and the sum over slots.

Each gradient has one writer and a fixed order of summation, so the bits repeat. Nothing that was saved is changed.
"""

from collections.abc import Collection, Sequence

import torch

from ..buffers import Array
from ..launch import aligned, ceil_div
from . import hopper
from .combine import combine
from .forward import Saved
from .grouped import Grouped, new_low
from .operands import Operands, PerPair, Projection, Rows
from .paths import Path
from .sums import Term, activation_back, base_outer, outer, outer_and_low, takes_outer_and_low, weighted_low
from .trace import Trace


class _Gradients(dict[str, Array]):
    def __init__(self, x: Operands, wanted: Collection[str]) -> None:
        self._x, self.wanted = x, wanted

    def new(self, name: str) -> Array:
        like = getattr(self._x, name)
        self[name] = like.new_empty(like.shape)
        return self[name]

    def term(self, name: str, low: Array) -> Term | None:
        """Return the term of a weight's gradient, or None if that is unwanted. `low` is [P, channels]."""
        if name not in self.wanted:
            return None
        out = self.new(name)
        return Term(low, out if name.endswith("_b") or name == "down_proj" else out.mT)


def _input_gradient(
    grouped: Grouped,
    rows: Rows,
    projections: Sequence[Projection],
    lows: Sequence[Array],
    lows_ready: bool,
    out: Array,
    trace: Trace | None,
) -> None:
    """The rows by pair are k times the size of the result, so they are made and summed for some columns at a time."""
    H, path = out.shape[1], grouped.path
    width = path.columns * ceil_div(H, path.columns * path.parts)
    parts: list[PerPair] = []
    for first in range(0, H, width):
        part = slice(first, min(first + width, H))
        if parts and trace is None and part.stop - first == width:
            per_pair = parts[0]
        else:
            per_pair = grouped.new_per_pair(part.stop - first)
        own, ready = [p.columns(part) for p in projections], lows_ready or first > 0
        grouped.project(rows, own, lows, per_pair.values, out_scales=per_pair.scales, lows_ready=ready)
        combine(per_pair, grouped.ids, None, grouped.E, out[:, part])
        parts.append(per_pair)
    if trace is not None:
        trace.by_pair("dslots", *parts)


def _needs_lows(wanted: Collection[str]) -> bool:
    """Return whether any of these gradients is made from the lows of the transposed gate and up."""
    return any(name in wanted for name in ("input_data", "gate_lora_a", "up_lora_a"))


def _add_up(shares: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(shares.sum(0).view(out.shape))


def _through_down_and_activation(
    grouped: Grouped,
    saved: Saved,
    dy: Array,
    projections: Sequence[Projection],
    lows: Sequence[Array],
    found: _Gradients,
    trace: Trace | None,
) -> tuple[Array, bool]:
    """Find all gradients that need the activation.

    Returns those of gate and up as [2, P, I], and whether their lows have been filled too.
    """
    down, low = projections[2], lows[2]
    (P, H), I, rows = (grouped.ids.numel(), dy.shape[1]), down.W.shape[1], grouped.by_token(dy)
    d = low.new_empty((2, P, I))
    weighted = d.new_empty((P, I)) if "down_proj" in found.wanted else None
    sides = {"gate_lora_b": saved.gate_low, "up_lora_b": saved.up_low, "down_lora_a": low}
    terms = [found.term(name, side) for name, side in sides.items()]
    # The CUDA product can take the activation's backward into its epilogue. The gradient of down's A then needs the
    # weighted activation in memory, so that must be no larger than the rows that the input's gradient needs later.
    has_room = weighted is not None or terms[2] is None or I * grouped.path.parts <= H
    if has_room and trace is None and grouped.takes_cuda(rows, [down]) and aligned(saved.gate_up):
        if weighted is None and terms[2] is not None:
            weighted = d.new_empty((P, I))
            d.plan.free_early(weighted)
        grouped.low_rank(rows, [down], [low])
        shares = hopper.project_back(grouped.routing, rows, down, low, saved.gate_up, d, weighted)
        if weighted is not None:
            outer(grouped, Rows(weighted[None]), terms[2])
        adapted = [way for way in range(2) if projections[way].rank]
        lows_ready = _needs_lows(found.wanted) and all(takes_outer_and_low(d[way], terms[way]) for way in adapted)
        if lows_ready:
            outer_and_low(grouped, d, terms[:2], projections[:2], lows[:2])
        else:
            for way in adapted:
                outer(grouped, Rows(d[way][None]), terms[way])
    else:
        grouped.project(rows, [down], [low], d[0])
        if trace is not None:
            trace.by_place(grouped.routing, dhidden=d[0])
        shares, lows_ready = activation_back(grouped, saved.gate_up, d, weighted, terms), False
    if "weights" in found.wanted:
        dy.plan.call(_add_up, shares, found.new("weights"))
    base_outer(grouped, dy, found.term("down_proj", weighted))
    return d, lows_ready


def backward(
    x: Operands,
    path: Path,
    alphas: Sequence[float],
    saved: Saved,
    dy: Array,
    wanted: Collection[str],
    trace: Trace | None = None,
) -> dict[str, Array]:
    """Return the gradients of the operands that are named in `wanted`: dense, and in their operands' dtypes."""
    found = _Gradients(x, wanted)
    if x.expert_ids.numel() == 0:
        for name in wanted:
            dy.plan.clear(found.new(name))
        return dict(found)
    grouped = Grouped(x, path)
    gate, up, down = (p.transposed() for p in x.projections(alphas))
    lows = [new_low(x, p.rank) for p in (gate, up, down)]
    if "down_lora_b" in wanted:
        outer(grouped, grouped.by_token(dy), found.term("down_lora_b", weighted_low(grouped, saved.down_low)))
    d, lows_ready = _through_down_and_activation(grouped, saved, dy, (gate, up, down), lows, found, trace)
    if trace is not None:
        trace.by_place(grouped.routing, dgate=d[0], dup=d[1])

    if "input_data" in wanted:
        _input_gradient(grouped, grouped.by_place(d), [gate, up], lows[:2], lows_ready, found.new("input_data"), trace)
    elif _needs_lows(wanted) and not lows_ready:
        grouped.low_rank(grouped.by_place(d), [gate, up], lows[:2])
    base_outer(grouped, x.input_data, found.term("gate_proj", d[0]))
    base_outer(grouped, x.input_data, found.term("up_proj", d[1]))
    outer(grouped, grouped.by_token(x.input_data), found.term("gate_lora_a", lows[0]), found.term("up_lora_a", lows[1]))
    return dict(found)
