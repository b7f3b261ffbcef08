"""The sequential part of the chunkwise form: the state's walk over the chunks, forwards and backwards.

Columns of the state are independent, so each program takes one sequence, one head and a slice of V. It holds the
state transposed, [V, K]: as the left operand of every product, it goes from one to the next without leaving registers.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..buffers import Array
from ..launch import card, ceil_div, stages_that_fit, strided, tile_for
from .padding import clear_padding
from .paths import Path, choose
from .pools import load_initial_state, pool_arguments, slot_of
from .prepare import Prepared
from .problem import Problem
from .scaled import in_units, times_block, unit_pointers
from .sequences import Chunks, chunk_of, locate_sequence
from .streams import fetch, put, stream
from .tiles import load_tokens, state_pointers, store_tokens
from .tilings import Tile, tiling

_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@triton.jit(do_not_specialize=["pool_size", "N", "T"])
def scan_kernel(
    q_in: tl.tensor,
    k_out: tl.tensor,
    W: tl.tensor,
    Aqk: tl.tensor,
    decay: tl.tensor,
    U: tl.tensor,
    initial: tl.tuple,
    final: tl.tuple,
    o: tl.tensor,
    states: tl.tensor,
    D: tl.tensor,
    units: tl.tensor,
    has_initial: tl.tensor,
    slots: tl.tuple,
    pool_size: tl.tensor,
    IN_PLACE: tl.constexpr,
    table: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    ALL_K: tl.constexpr,
    BV: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    ONLY_LAST: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    slices = tl.cdiv(V, BV)
    i_seq, i_head = pid // slices // HV, pid // slices % HV
    i_batch, start, length, first = locate_sequence(i_seq + N - 1 if ONLY_LAST else i_seq, table, N, T, C)
    first_v = tl.program_id(0) % slices * BV
    d_k, d_v = tl.arange(0, ALL_K), first_v + tl.arange(0, BV)
    m_state = (d_v[:, None] < V) & (d_k[None, :] < K)

    source = i_seq
    if slots is not None:
        source = slot_of(slots, 1, pool_size, i_seq, 0)
        if source < 0:  # The results were cleared.
            return
    if IN_PLACE:
        if length == 0:  # Its slot may be a stale one, which another sequence is updating.
            return
    S = load_initial_state(initial, has_initial, i_seq, source, i_head, d_k, d_v, m_state)
    for n in range(tl.cdiv(length, C).to(tl.int32)):
        i_block = (first + n) * HV + i_head
        b_S, S_unit = in_units(S, DTYPE)
        b_S = b_S.to(DTYPE)
        recalled = times_block(b_S, S_unit, tl.trans(fetch(W, i_block, 0, C, K, ALL_K)), None, PRECISION)
        b_D = -recalled if U is None else tl.trans(fetch(U, i_block, first_v, C, V, BV)) - recalled
        b_D, D_unit = in_units(b_D, DTYPE)
        b_D = b_D.to(DTYPE)
        if o is not None:
            b_o = times_block(b_S, S_unit, tl.trans(fetch(q_in, i_block, 0, C, K, ALL_K)), None, PRECISION)
            b_o = times_block(b_D, D_unit, tl.trans(fetch(Aqk, i_block, 0, C, C, C)), b_o, PRECISION)
        b_k = fetch(k_out, i_block, 0, C, K, ALL_K)
        S = times_block(b_D, D_unit, b_k, S * fetch(decay, i_block, 0, 1, K, ALL_K), PRECISION)
        if o is not None:
            store_tokens(o, chunk_of(i_batch, start, length, n, C), T, i_head, HV, d_v, V, tl.trans(b_o.to(DTYPE)))
        if states is not None:
            put(states, i_block, first_v, 0, V, K, b_S)
            put(D, i_block, 0, first_v, C, V, tl.trans(b_D))
        if units is not None:
            p_S, p_D = unit_pointers(units, i_block, d_v, V)
            tl.store(p_S, S_unit)
            tl.store(p_D, D_unit)
    if final is not None:
        target = state_pointers(final, source if IN_PLACE else i_seq, i_head, d_k, d_v)
        tl.store(target, S.to(final[0].dtype.element_ty), mask=m_state)


@triton.jit(do_not_specialize=["N", "T"])
def scan_back_kernel(
    q_in: tl.tensor,
    k_out: tl.tensor,
    W: tl.tensor,
    Aqk: tl.tensor,
    decay: tl.tensor,
    do: tl.tuple,
    d_final: tl.tuple,
    d_initial: tl.tuple,
    d_states: tl.tensor,
    dD: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    ALL_K: tl.constexpr,
    BV: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    slices = tl.cdiv(V, BV)
    i_seq, i_head = pid // slices // HV, pid // slices % HV
    i_batch, start, length, first = locate_sequence(i_seq, table, N, T, C)
    first_v = tl.program_id(0) % slices * BV
    d_k, d_v = tl.arange(0, ALL_K), first_v + tl.arange(0, BV)
    m_state = (d_v[:, None] < V) & (d_k[None, :] < K)

    dS = tl.zeros([BV, ALL_K], tl.float32)
    if d_final is not None:
        dS = tl.load(state_pointers(d_final, i_seq, i_head, d_k, d_v), mask=m_state, other=0.0)
    count, one = tl.cdiv(length, C).to(tl.int32), tl.full([BV], 1.0, tl.float32)
    for back in range(count):
        n = count - 1 - back
        i_block = (first + n) * HV + i_head
        b_dS, dS_unit = in_units(dS, DTYPE)
        b_dS = b_dS.to(DTYPE)
        b_do = tl.trans(load_tokens(do, chunk_of(i_batch, start, length, n, C), i_head, d_v, V).to(DTYPE))
        b_dD = times_block(b_do, one, fetch(Aqk, i_block, 0, C, C, C), None, PRECISION)
        b_dD = times_block(b_dS, dS_unit, tl.trans(fetch(k_out, i_block, 0, C, K, ALL_K)), b_dD, PRECISION)
        b_dD, dD_unit = in_units(b_dD, DTYPE)
        b_q = fetch(q_in, i_block, 0, C, K, ALL_K)
        dS = times_block(b_do, one, b_q, dS * fetch(decay, i_block, 0, 1, K, ALL_K), PRECISION)
        dS = times_block((-b_dD).to(DTYPE), dD_unit, fetch(W, i_block, 0, C, K, ALL_K), dS, PRECISION)
        if d_states is not None:
            put(d_states, i_block, first_v, 0, V, K, b_dS)
            put(dD, i_block, 0, first_v, C, V, tl.trans(b_dD.to(DTYPE)))
        if units is not None:
            p_dS, p_dD = unit_pointers(units, i_block, d_v, V)
            tl.store(p_dS, dS_unit)
            tl.store(p_dD, dD_unit)
    if d_initial is not None:
        tl.store(state_pointers(d_initial, i_seq, i_head, d_k, d_v), dS, mask=m_state)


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


@dataclass(frozen=True, kw_only=True)
class ScanPath(Path):
    row: int  # of `Tiling.scans`


def _fit_the_card(p: Problem, row: int, scans: int = 1) -> bool:
    return p.fits_the_card(slices=scans * ceil_div(p.sizes[5], tiling(p).scans[row].values))


# Each slice of V reads the whole chunk, so slices are narrow only while wide ones would leave the card idle.
NARROW_SCAN = ScanPath(name="narrow-scan", row=0, is_fast=lambda p: _fit_the_card(p, 0))
WIDE_SCAN = ScanPath(name="wide-scan", row=1)
PAIRED_SCANS = ScanPath(  # Two scans run at once, on two streams.
    name="paired-scans",
    row=2,
    refusal=lambda p: None if len(tiling(p).scans) > 2 else "it needs 16-bit blocks, K = 128 and V a multiple of that",
    is_fast=lambda p: p.long_sequences and _fit_the_card(p, 2, scans=2),
)
ONE_SCAN, TWO_SCANS = (NARROW_SCAN, WIDE_SCAN), (PAIRED_SCANS, NARROW_SCAN, WIDE_SCAN)


class _Scan:
    """One launch of either kernel: its config, and its operands in the form that the config reads them."""

    def __init__(self, p: Problem, chunks: Chunks, path: ScanPath | None = None) -> None:
        K, V = p.sizes[4:]
        C, ALL_K, item = chunks.size, tile_for(K), p.operands.itemsize
        tile = tiling(p).scans[(path or choose(ONE_SCAN, p)).row]
        BV, wanted = tile_for(V, tile.values), tile.stages if p.precision == "tf32" and ALL_K * item <= 512 else 1
        while 2 * BV * ALL_K * item > card(p.q.device).shared_bytes:  # fp32 sends the state through it in two parts.
            BV //= 2
        per_stage = C * ((3 * ALL_K + C) * item + BV * p.unbounded.itemsize)
        stages = stages_that_fit(p.q.device, wanted, per_stage, (ALL_K + C) * BV * item)
        self.tile: Tile = tile._replace(
            values=BV, warps=tile.warps if ALL_K * (2 if p.precision == "tf32" else 4) <= 256 else 8, stages=stages
        )
        self.p, self.chunks = p, chunks

    def by_token(self, x: Array) -> Any:
        return stream(x, self.chunks.size, self.tile.values, self.tile.hopper)

    def results(self, walk: Walk) -> tuple[Any, ...]:
        states = stream(walk.states, self.tile.values, tile_for(walk.states.shape[-1]), self.tile.hopper)
        return states, self.by_token(walk.D), walk.units

    def launch(self, kernel: Any, x: Prepared, *others: Any, one_sequence: bool = False) -> None:
        """With `one_sequence`, the forward scan takes only the last, and the backward scan only the first."""
        p, chunks, BV, bulk = self.p, self.chunks, self.tile.values, self.tile.hopper
        _, T, _, HV, K, V = p.sizes
        whole = [stream(y, chunks.size, tile_for(y.shape[3]), bulk) for y in (x.q_in, x.k_out, x.W, x.Aqk)]
        programs = (1 if one_sequence else chunks.sequences) * HV * ceil_div(V, BV)
        which = {"ONLY_LAST": one_sequence} if "ONLY_LAST" in kernel.arg_names else {}
        p.plan.launch(
            kernel, programs, *whole, stream(x.decay, 1, tile_for(K), bulk), *others,
            chunks.table, chunks.sequences, T, HV, K=K, V=V, C=chunks.size, ALL_K=tile_for(K), BV=BV,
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


def scan_both_ways(
    p: Problem, chunks: Chunks, x: Prepared, do: Array, d_final: Array | None
) -> tuple[Walk, Walk, Array]:
    """The walk each way, and the gradient of the first state.

    Neither scan needs the other, so they run at once if the card has room for both.
    """
    path = choose(TWO_SCANS, p)
    ahead, scan, paired = scan_states(p, chunks, x, path), _Scan(p, chunks, path), path is PAIRED_SCANS
    back, d_initial = Walk.new(p, chunks, None if paired or p.scaled else x.U), p.new_state(p.initial_state is not None)
    scan.launch(scan_back_kernel, x, strided(do), p.state_view(d_final), p.state_view(d_initial), *scan.results(back))
    if paired:
        p.plan.overlap_last_two()
    return ahead, back, d_initial
