"""Launching the two scans, of scan.py or scans.cu: their configs, and what they leave in memory."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..buffers import Array
from ..launch import ceil_div, stages_that_fit, strided, tile_for
from . import hopper
from .compose import Maps, plan_composition
from .padding import clear_padding
from .paths import choose
from .pools import pool_arguments
from .prepare import Prepared
from .problem import Problem
from .scan import scan_back_kernel, scan_kernel
from .scan_paths import BOTH_WAYS, ONE_SCAN, PAIRED_SCANS, SEGMENTED_SCANS, TWO_SCANS, ScanPath
from .sequences import Chunks
from .streams import stream
from .tilings import Tile, tiling

_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


class Walk(NamedTuple):
    """What a scan leaves of each chunk. The backward's has the gradients of the leaving state and of D."""

    states: Array  # [chunks, HV, V, K]: the state that enters it
    D: Array  # the rows U - W S
    units: Array | None  # see scaled.py

    @classmethod
    def new(cls, p: Problem, chunks: Chunks, D: Array | None = None) -> "Walk":
        _, _, _, HV, K, V = p.sizes
        units = p.q.new_empty((chunks.slots, HV, 2, V), dtype=torch.float32) if p.scaled else None
        return cls(p.q.new_empty((chunks.slots, HV, V, K), dtype=p.operands), D or p.scratch(chunks, V), units)


def _fitted(tile: Tile, p: Problem, C: int) -> Tile:
    """Return a scan's config, adapted to the problem's sizes and to the card's shared memory."""
    ALL_K, item, BV = tile_for(p.sizes[4]), p.operands.itemsize, tile_for(p.sizes[5], tile.values)
    a_step = C * ((3 * ALL_K + C) * item + BV * p.unbounded.itemsize)
    saved = 0 if tile.hopper else a_step  # mma.sync has the operands of its last stage in registers.
    parts = 1 if p.precision == "tf32" else 2  # in which the state and D pass through shared memory
    stages = stages_that_fit(p.q.device, tile.stages, a_step, parts * (ALL_K + C) * BV * item - saved)
    return tile._replace(values=BV, stages=stages)


class _Scan:
    """One launch of either kernel: its config, and its operands in the form that the config reads them."""

    def __init__(self, p: Problem, chunks: Chunks, path: ScanPath | None = None) -> None:
        tile = tiling(p).scans[(path or choose(ONE_SCAN, p)).row]
        self.p, self.chunks, self.tile = p, chunks, _fitted(tile, p, chunks.size)

    def by_token(self, x: Array) -> Any:
        return stream(x, self.chunks.size, self.tile.values, self.tile.hopper)

    def results(self, walk: Walk) -> tuple[Any, ...]:
        states = stream(walk.states, self.tile.values, tile_for(walk.states.shape[-1]), self.tile.hopper)
        return states, self.by_token(walk.D), walk.units

    def launch(
        self,
        kernel: triton.JITFunction,
        x: Prepared,
        *others: Any,
        one_sequence: bool = False,
        segments: Chunks | None = None,
        task: str = "walk",
    ) -> None:
        """With `one_sequence`, the forward scan takes only the last, and the backward scan only the first.

        With `segments`, each program takes one. The backward scan's `task` may then be "maps".
        """
        p, chunks, BV, bulk = self.p, self.chunks, self.tile.values, self.tile.hopper
        _, T, _, HV, K, V = p.sizes
        whole = [stream(y, chunks.size, tile_for(y.shape[3]), bulk) for y in (x.q_in, x.k_out, x.W, x.Aqk)]
        runs, cuts = 1 if one_sequence else chunks.sequences, (None, 0, 0, "none")
        if segments is not None:
            runs, cuts = segments.slots, (segments.table, segments.each, segments.size, task)
        which = {"ONLY_LAST": one_sequence} if "ONLY_LAST" in kernel.arg_names else {}
        p.plan.launch(
            kernel, runs * HV * ceil_div(V, BV), *whole, stream(x.decay, 1, tile_for(K), bulk), x.units, *others,
            chunks.table, chunks.sequences, T, HV, *cuts, K=K, V=V, C=chunks.size, ALL_K=tile_for(K), BV=BV,
            DTYPE=_DTYPES[p.operands], PRECISION=p.precision, **which, **self.tile.options,
        )  # fmt: skip


def scan_outputs(p: Problem, chunks: Chunks, x: Prepared) -> tuple[Array, Array]:
    """o and the final state. No state is written per chunk."""
    scan, o, final, (slots, _, pool_size) = _Scan(p, chunks), p.output(p.q.dtype), p.final_state(), pool_arguments(p)
    if slots is None:
        clear_padding(o, chunks)
    else:  # Any sequence may be padding.
        p.plan.clear(o)
    ends = (p.state_view(p.initial_state), p.state_view(final))
    pool = (p.has_initial_state, slots, pool_size, p.in_place)
    scan.launch(scan_kernel, x, scan.by_token(x.U), *ends, o, None, None, None, *pool)
    return o, final


def scan_states(p: Problem, chunks: Chunks, x: Prepared, path: ScanPath | None = None) -> Walk:
    scan, walk, initial = _Scan(p, chunks, path), Walk.new(p, chunks), p.state_view(p.initial_state)
    pool = (p.has_initial_state, None, 0, False)
    scan.launch(scan_kernel, x, scan.by_token(x.U), initial, None, None, *scan.results(walk), *pool)
    return walk


def scan_map(p: Problem, chunks: Chunks, x: Prepared, added: Array, identity: Array, carried: Array | None) -> None:
    """The last sequence takes a state S to `carried` S + `added`. The first is [1, HV, K, K], the second as a state.

    `carried` is what becomes of the identity when no values are written.
    """
    path, unused = choose(ONE_SCAN if carried is None else TWO_SCANS, p), (*[None] * 6, 0, False)
    scan = _Scan(p, chunks, path)
    scan.launch(scan_kernel, x, scan.by_token(x.U), None, strided(added), *unused, one_sequence=True)
    if carried is not None:
        square = _Scan(p._replace(v=p.g), chunks, path)  # Only the shape of v is read.
        square.launch(scan_kernel, x, None, strided(identity), strided(carried), *unused, one_sequence=True)
    if path is PAIRED_SCANS:
        p.plan.overlap_last_two()


def scan_map_back(p: Problem, chunks: Chunks, x: Prepared, do: Array, added: Array) -> None:
    """The gradient that the first sequence's own outputs give its initial state."""
    unused = (None, None, None)
    _Scan(p, chunks).launch(scan_back_kernel, x, strided(do), None, strided(added), *unused, one_sequence=True)


def _both_ways_in_segments(
    p: Problem, chunks: Chunks, x: Prepared, do: Array, d_final: Array | None
) -> tuple[Walk, Walk, Array]:
    """The state's gradient goes back through a segment by dS -> M^T dS + B', with the M of the forward."""
    scan, (segments, maps) = _Scan(p, chunks, SEGMENTED_SCANS), hopper.segment_states(p, multiple_of=chunks.size)
    ahead, no_pool = Walk.new(p, chunks), (None, None, 0, False)
    states = (strided(maps.added), None, None)
    scan.launch(scan_kernel, x, scan.by_token(x.U), *states, *scan.results(ahead), *no_pool, segments=segments)

    back_maps = Maps(maps.added, maps.carried.mT, maps.diagonal)  # The forward's states make way.
    ends = (p.state_view(d_final), strided(back_maps.added))
    scan.launch(scan_back_kernel, x, strided(do), *ends, None, None, None, segments=segments, task="maps")
    plan_composition(back_maps, segments, backwards=True)
    back, d_initial = Walk.new(p, chunks, None if p.scaled else x.U), p.new_state(p.initial_state is not None)
    first_and_last = (strided(back_maps.added), p.state_view(d_initial))
    scan.launch(scan_back_kernel, x, strided(do), *first_and_last, *scan.results(back), segments=segments)
    return ahead, back, d_initial


def _both_ways_in_cuda(
    p: Problem, chunks: Chunks, x: Prepared, do: Array, d_final: Array | None, width: int
) -> tuple[Walk, Walk, Array]:
    ahead, back, d_initial = Walk.new(p, chunks, x.U), Walk.new(p, chunks), p.new_state(p.initial_state is not None)
    hopper.scans(
        p, chunks, width, do, d_final, d_initial, q_in=x.q_in, k_out=x.k_out, W=x.W, Aqk=x.Aqk, U=x.U,
        states=ahead.states, d_states=back.states, dD=back.D, decay=x.decay,
    )  # fmt: skip
    return ahead, back, d_initial


def scan_both_ways(
    p: Problem, chunks: Chunks, x: Prepared, do: Array, d_final: Array | None
) -> tuple[Walk, Walk, Array]:
    """The walk each way, and the gradient of the first state.

    Neither scan needs the other, so they run at once if the card has room for both.
    """
    path = choose(BOTH_WAYS, p)
    if path is SEGMENTED_SCANS:
        return _both_ways_in_segments(p, chunks, x, do, d_final)
    if path.cuda_width:
        return _both_ways_in_cuda(p, chunks, x, do, d_final, path.cuda_width)
    ahead, scan, paired = scan_states(p, chunks, x, path), _Scan(p, chunks, path), path is PAIRED_SCANS
    back, d_initial = Walk.new(p, chunks, None if paired or p.scaled else x.U), p.new_state(p.initial_state is not None)
    scan.launch(scan_back_kernel, x, strided(do), p.state_view(d_final), p.state_view(d_initial), *scan.results(back))
    if paired:
        p.plan.overlap_last_two()
    return ahead, back, d_initial
