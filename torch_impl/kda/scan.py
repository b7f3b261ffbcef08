"""The sequential part of the chunkwise form: the state's walk over the chunks, forwards and backwards.

Columns of the state are independent, so each program takes one sequence, one head and a slice of V.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..launch import card, ceil_div, dot_precision, pick, stages_that_fit, strided, tile_for
from ..tile_math import dot
from .prepare import Prepared
from .problem import Problem
from .sequences import Chunks, locate_sequence
from .tiles import load_columns, load_rows, load_tokens, state_pointers, store_rows

V_SLICES = (32, 64)


@triton.jit(do_not_specialize=["N", "T", "BT"])
def scan_kernel(
    x: tl.tuple,
    initial: tl.tuple,
    final: tl.tuple,
    o: tl.tensor,
    states: tl.tensor,
    D: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    BT: tl.tensor,
    HV: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    ALL_K: tl.constexpr,
    BV: tl.constexpr,
    PRECISION: tl.constexpr,
):
    DTYPE: tl.constexpr = x.W.dtype.element_ty
    pid = tl.program_id(0).to(tl.int64)
    slices = tl.cdiv(V, BV)
    i_seq, i_head = pid // slices // HV, pid // slices % HV
    i_batch, start, length, first = locate_sequence(i_seq, table, N, T, C)
    c, d_k = tl.arange(0, C), tl.arange(0, ALL_K)
    d_v = tl.program_id(0) % slices * BV + tl.arange(0, BV)
    m_state = (d_k[:, None] < K) & (d_v[None, :] < V)

    S = tl.zeros([ALL_K, BV], tl.float32)
    if initial is not None:
        S = tl.load(state_pointers(initial, i_seq, i_head, d_k, d_v), mask=m_state, other=0.0)
    for n in range(tl.cdiv(length, C).to(tl.int32)):
        m_t = n * C + c < length
        tokens = i_batch * T + start + n * C + c
        rows = i_head * BT + tokens
        i_state = (first + n) * HV + i_head
        b_S = S.to(DTYPE)
        recalled = dot(load_rows(x.W, rows, m_t, d_k, K), b_S, None, PRECISION)
        b_D = (load_rows(x.U, rows, m_t, d_v, V) - recalled).to(DTYPE)
        if o is not None:
            b_o = dot(load_rows(x.q_in, rows, m_t, d_k, K), b_S, None, PRECISION)
            b_o = dot(load_rows(x.Aqk, rows, m_t, c, C), b_D, b_o, PRECISION)
            store_rows(o, tokens * HV + i_head, m_t, d_v, V, b_o)
        if states is not None:
            store_rows(states, i_state * K + d_k, d_k < K, d_v, V, b_S)
            store_rows(D, rows, m_t, d_v, V, b_D)
        decay = tl.load(x.decay + i_state * K + d_k, mask=d_k < K, other=0.0)
        S = dot(load_columns(x.k_out, rows, m_t, d_k, K), b_D, S * decay[:, None], PRECISION)
    if final is not None:
        tl.store(state_pointers(final, i_seq, i_head, d_k, d_v), S, mask=m_state)


@triton.jit(do_not_specialize=["N", "T", "BT"])
def scan_back_kernel(
    x: tl.tuple,
    do: tl.tuple,
    d_final: tl.tuple,
    d_initial: tl.tuple,
    d_states: tl.tensor,
    dD: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    BT: tl.tensor,
    HV: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    ALL_K: tl.constexpr,
    BV: tl.constexpr,
    PRECISION: tl.constexpr,
):
    DTYPE: tl.constexpr = x.W.dtype.element_ty
    pid = tl.program_id(0).to(tl.int64)
    slices = tl.cdiv(V, BV)
    i_seq, i_head = pid // slices // HV, pid // slices % HV
    i_batch, start, length, first = locate_sequence(i_seq, table, N, T, C)
    c, d_k = tl.arange(0, C), tl.arange(0, ALL_K)
    d_v = tl.program_id(0) % slices * BV + tl.arange(0, BV)
    m_state = (d_k[:, None] < K) & (d_v[None, :] < V)

    dS = tl.zeros([ALL_K, BV], tl.float32)
    if d_final is not None:
        dS = tl.load(state_pointers(d_final, i_seq, i_head, d_k, d_v), mask=m_state, other=0.0)
    count = tl.cdiv(length, C).to(tl.int32)
    for back in range(count):
        n = count - 1 - back
        m_t = n * C + c < length
        t = start + n * C + c
        rows = i_head * BT + i_batch * T + t
        i_state = (first + n) * HV + i_head
        b_dS = dS.to(DTYPE)
        store_rows(d_states, i_state * K + d_k, d_k < K, d_v, V, b_dS)
        b_do = load_tokens(do, i_batch, t, m_t, i_head, d_v, V)
        b_dD = dot(load_columns(x.Aqk, rows, m_t, c, C), b_do, None, PRECISION)
        b_dD = dot(load_rows(x.k_out, rows, m_t, d_k, K), b_dS, b_dD, PRECISION)
        store_rows(dD, rows, m_t, d_v, V, b_dD)
        decay = tl.load(x.decay + i_state * K + d_k, mask=d_k < K, other=0.0)
        dS = dot(load_columns(x.q_in, rows, m_t, d_k, K), b_do, dS * decay[:, None], PRECISION)
        dS = dot(load_columns(x.W, rows, m_t, d_k, K), (-b_dD).to(DTYPE), dS, PRECISION)
    if d_initial is not None:
        tl.store(state_pointers(d_initial, i_seq, i_head, d_k, d_v), dS, mask=m_state)


def _launch(kernel: Any, p: Problem, chunks: Chunks, *tensors: Any) -> None:
    B, T, _, HV, K, V = p.sizes
    C, ALL_K, device = chunks.size, tile_for(K), p.q.device
    # Each slice reads the whole chunk, so slices are narrow only while wide ones would leave the card idle.
    wide = chunks.sequences * HV * ceil_div(V, V_SLICES[0]) > card(device).multiprocessors
    BV = tile_for(V, pick(V_SLICES, int(wide)))
    item = p.q.element_size()
    stages = stages_that_fit(
        device, 3 if item == 2 else 1, C * (3 * ALL_K + C + BV) * item, (ALL_K + 2 * C) * BV * item
    )
    kernel[(chunks.sequences * HV * ceil_div(V, BV),)](
        *tensors, chunks.table, chunks.sequences, T, B * T, HV,
        K=K, V=V, C=C, ALL_K=ALL_K, BV=BV, PRECISION=dot_precision(p.q.dtype),
        num_warps=4 if ALL_K * item <= 256 else 8, num_stages=stages,
    )  # fmt: skip


def _per_chunk_states(p: Problem, chunks: Chunks) -> Tensor:
    _, _, _, HV, K, V = p.sizes
    return p.q.new_empty((chunks.slots, HV, K, V))


def scan_outputs(p: Problem, chunks: Chunks, x: Prepared) -> tuple[Tensor, Tensor]:
    """o and the final state. No state is written per chunk."""
    o, final = p.new_like(p.v), p.new_state(p.output_final_state)
    _launch(scan_kernel, p, chunks, x, p.state_view(p.initial_state), p.state_view(final), o, None, None)
    return o, final


def scan_states(p: Problem, chunks: Chunks, x: Prepared) -> tuple[Tensor, Tensor]:
    """The state that enters each chunk [chunks, HV, K, V], and the rows D = U - W S."""
    states, D = _per_chunk_states(p, chunks), p.scratch(p.v.shape[3])
    _launch(scan_kernel, p, chunks, x, p.state_view(p.initial_state), None, None, states, D)
    return states, D


def scan_back(p: Problem, chunks: Chunks, x: Prepared, do: Tensor, d_final: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of the state that leaves each chunk, of D and of the initial state. dD takes U's place."""
    d_states, d_initial = _per_chunk_states(p, chunks), p.new_state(p.initial_state is not None)
    _launch(scan_back_kernel, p, chunks, x, strided(do), p.state_view(d_final), p.state_view(d_initial), d_states, x.U)
    return d_states, x.U, d_initial
