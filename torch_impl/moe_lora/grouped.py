"""The launches of the grouped GEMMs, on one call's routing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..buffers import Array
from ..launch import MMA_SYNC, card, ceil_div, dot_precision, stages_that_fit, strided, tile_for
from . import hopper
from .instructions import is_pipelined
from .low_rank import low_rank_kernel
from .operands import Operands, PerPair, Projection, Rows
from .paths import Path
from .project import project_kernel
from .rescale import rescale
from .route import route
from .views import fixed_view

_SPARE_BYTES = 8192  # of shared memory, beside the loop's stages


class _Argument(NamedTuple):
    """A projection as the kernels take it."""

    W: Any
    A: Any
    B: Any
    scaling: float
    low: Array
    R: tl.constexpr
    BR: tl.constexpr


def _arguments(projections: Sequence[Projection], lows: Sequence[Array]) -> list[_Argument | None]:
    found: list[_Argument | None] = [None, None]
    for i, (p, low) in enumerate(zip(projections, lows, strict=True)):
        # With no adapter, W stands in for the factors and is not read: triton 3.6 cannot compile a None here.
        W, A, B = (fixed_view(p.W if x is None else x) for x in (p.W, p.A, p.B))
        found[i] = _Argument(W, A, B, p.scaling, low, tl.constexpr(p.rank), tl.constexpr(tile_for(p.rank)))
    return found


def _bulk(weights: Sequence[Array], BN: int, BD: int) -> list[TensorDescriptor] | None:
    """Describe aligned weights for bulk copies, or return None unless the same axis is dense in all of them."""
    if weights[0].stride(2) != 1:
        weights, BN, BD = [W.mT for W in weights], BD, BN
    if any(W.stride(2) != 1 or 0 in W.stride() for W in weights):
        return None
    return [TensorDescriptor.from_tensor(W, [1, BN, BD]) for W in weights]


def _first_factors(projections: Sequence[Projection]) -> list[Array]:
    return [p.A for p in projections if p.A is not None]


def new_low(x: Operands, rank: int) -> Array:
    """Return room for scaling * x A^T by place, padded with zeros to a tile's width."""
    return x.input_data.new_empty((x.expert_ids.numel(), rank and tile_for(rank)), dtype=x.inner_dtype)


class Grouped:
    """One call's routing, and the GEMMs on it."""

    def __init__(self, x: Operands, path: Path) -> None:
        self.ids, self.E, self.dtype = x.expert_ids, x.gate_proj.shape[0], x.input_data.dtype
        self.plan, self.path = self.ids.plan, path
        self.routing = route(self.ids, x.weights, self.E, self.path.rows)
        self.precision = dot_precision(self.dtype) if self.dtype == torch.float32 else "tf32"

    def by_token(self, x: Array) -> Rows:
        return Rows(x[None], self.routing.tokens)

    def by_place(self, x: Array) -> Rows:
        """Return x [ways, P, D], which is in the inner dtype, as a product's input."""
        if x.dtype == self.dtype:
            return Rows(x)
        narrow, scales = rescale(x)
        return Rows(narrow, None, scales)

    def new_per_pair(self, width: int) -> PerPair:
        """Return room for what `project` makes of rows by place."""
        P, grain = self.ids.numel(), tile_for(width, self.path.columns)
        values = self.ids.new_empty((P, width), dtype=self.dtype)
        if self.dtype != torch.float16:
            return PerPair(values, None, grain)
        return PerPair(values, values.new_empty((P, ceil_div(width, grain)), dtype=torch.float32), grain)

    def takes_cuda(self, rows: Rows, projections: Sequence[Projection]) -> bool:
        return self.path.cuda and hopper.takes_project(rows, projections)

    def low_rank(self, rows: Rows, projections: Sequence[Projection], lows: Sequence[Array]) -> None:
        """Fill each projection's low, in a pass of its own."""
        if not (ranks := sum(low.shape[1] for low in lows)):
            return
        (ways, _, D), BM = rows.values.shape, self.path.rows
        BD = tile_for(D, 128 // self.dtype.itemsize if ranks <= 64 else 32)
        per_stage = (ways * BM + ranks) * BD * lows[0].element_size()
        options = {} if is_pipelined(rows.values, _first_factors(projections), D) else MMA_SYNC
        self.plan.launch(
            low_rank_kernel, self.routing.tiles.shape[0],
            strided(rows.values), rows.sources, rows.scales, *_arguments(projections, lows), self.routing,
            D, BM, BD, ways == 2, self.precision,
            num_warps=4 if ranks <= 64 else 8, num_stages=stages_that_fit(self.ids.device, 3, per_stage), **options,
        )  # fmt: skip

    def project(
        self,
        rows: Rows,
        projections: Sequence[Projection],
        lows: Sequence[Array],
        out: Array,
        *,
        out_scales: Array | None = None,
        kept: Array | None = None,
        lows_ready: bool = False,
    ) -> None:
        """Fill out [P, N] and each projection's low. Gate and up go to `kept` if it has room.

        Rows that are gathered from tokens leave their results by place. Rows by place leave them by pair.
        """
        path, item, (ways, _, D), N = self.path, self.dtype.itemsize, rows.values.shape, out.shape[1]
        keep = kept is not None and kept.numel() > 0
        in_loop = not (lows_ready or path.busy) and all(low.shape[1] <= 16 for low in lows)
        if not (lows_ready or in_loop):
            self.low_rank(rows, projections, lows)
        if self.takes_cuda(rows, projections):
            hopper.project(self.routing, rows, projections, lows, out, kept if keep else None)
            return
        BN, BD, bulk = tile_for(N, path.columns * ways // len(projections)), tile_for(D, 128 // item), None
        weights = [p.W for p in projections]
        pipelined = is_pipelined(rows.values, weights + (_first_factors(projections) if in_loop else []), D)
        if path.busy and pipelined and card(out.device).hopper:
            bulk = _bulk(weights, BN, BD)
        # The bytes that a step loads for each unit of its depth
        step = (ways * path.rows + len(projections) * BN) * item // (ways if bulk else 1)
        step += sum(low.shape[1] * low.element_size() for low in lows) if in_loop else 0
        if not bulk and (ways == 2 or stages_that_fit(out.device, 3, step * BD, _SPARE_BYTES) < 3):
            BD = tile_for(BD // 2)
        stages = stages_that_fit(out.device, 4 if item == 2 else 2, step * BD, _SPARE_BYTES)
        targets = self.routing.pairs if rows.sources is None else None
        descriptors = [*(bulk or ()), None, None][:2]
        self.plan.launch(
            project_kernel, self.routing.tiles.shape[0] * ceil_div(N, BN),
            strided(rows.values), rows.sources, rows.scales, *_arguments(projections, lows), *descriptors,
            strided(out[None]), out_scales, targets, None if kept is None else strided(kept),
            int(keep), self.routing, N, D, path.rows, BN, BD, in_loop, ways == 2, self.precision,
            num_warps=path.warps, num_stages=stages, **({} if pipelined else MMA_SYNC),
        )  # fmt: skip
