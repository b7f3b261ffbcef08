"""The launches of the forward: route, gate and up, down, combine."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..buffers import Array
from .combine import combine
from .grouped import Grouped, new_low
from .operands import PROJECTIONS, Operands
from .paths import Path
from .trace import Trace


class Saved(NamedTuple):
    """What the backward needs beside the operands, by place."""

    gate_up: Array  # [2, P, I], or [2, 0, I] if there will be no backward
    gate_low: Array
    up_low: Array
    down_low: Array


def new_saved(x: Operands, keep: bool, dtype: torch.dtype | None = None) -> Saved:
    shape = (2, x.expert_ids.numel() if keep else 0, x.gate_proj.shape[1])
    ranks = [0 if A is None else A.shape[1] for A, _ in map(x.factors, PROJECTIONS)]
    return Saved(x.input_data.new_empty(shape, dtype=dtype or x.inner_dtype), *(new_low(x, rank) for rank in ranks))


def forward(x: Operands, path: Path, alphas: Sequence[float], saved: Saved, trace: Trace | None = None) -> Array:
    """Return y [T, H], and fill `saved`."""
    data, P, (E, I, H) = x.input_data, x.expert_ids.numel(), x.gate_proj.shape
    y = data.new_empty(data.shape)
    if P == 0:
        y.plan.clear(y)
        return y
    grouped, (gate, up, down) = Grouped(x, path), x.projections(alphas)
    hidden, per_pair = data.new_empty((P, I), dtype=x.inner_dtype), grouped.new_per_pair(H)
    grouped.project(grouped.by_token(data), [gate, up], saved[1:3], hidden, kept=saved.gate_up)
    grouped.project(grouped.by_place(hidden[None]), [down], saved[3:], per_pair.values, out_scales=per_pair.scales)
    if trace is not None:
        trace.by_place(grouped.routing, gate=saved.gate_up[0], up=saved.gate_up[1], hidden=hidden)
        trace.by_pair("down", per_pair)
    combine(per_pair, grouped.ids, x.weights, E, y)
    return y
