"""Backward through the decays and scores, per chunk and slice of K: the gate's gradients, and those of q and k."""

import triton
import triton.language as tl

from ..tile_math import dot
from .gate import log_decay
from .sequences import locate_chunk, locate_sequence, sequence_of
from .spans import add_to_gates, decay_over, parts_at, split_gate, to_middle
from .tiles import load_columns, load_rows, load_tokens, state_pointers, store_rows


@triton.jit
def in_fp32(
    stored: tl.tensor,
    exact: tl.tuple,
    use_exact: tl.tensor,
    i_seq: tl.tensor,
    i_head: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    mask: tl.tensor,
):
    """A stored tile [V, K] of a state in fp32. At a sequence's ends, the caller's own fp32 state takes its place."""
    wide = stored.to(tl.float32)
    if exact is not None:
        if use_exact:
            swapped = (exact[0], exact[1], exact[2], exact[4], exact[3])
            wide = tl.load(state_pointers(swapped, i_seq, i_head, d_v, d_k), mask=mask, other=0.0)
    return wide


@triton.jit(do_not_specialize=["N", "T", "BT"])
def grad_keys_kernel(
    q: tl.tuple,
    k: tl.tuple,
    do: tl.tuple,
    g: tl.tuple,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    lower_bound: tl.tensor,
    initial: tl.tuple,
    d_final: tl.tuple,
    scalars: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    D: tl.tensor,
    dR: tl.tensor,
    dAqk: tl.tensor,
    dAkk: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    dg: tl.tensor,
    dbeta_parts: tl.tensor,
    gate_sums: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    BT: tl.tensor,
    HV: tl.tensor,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    LEVELS: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    PARTS: tl.constexpr,
    GATE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    DTYPE: tl.constexpr = D.dtype.element_ty
    i_slice = tl.program_id(0) % (PARTS - 1)
    i_state = tl.program_id(0).to(tl.int64) // (PARTS - 1)
    i_head = i_state % HV
    i_batch, t, m_t = locate_chunk(i_state // HV, table, N, T, C)
    rows = i_head * BT + i_batch * T + t
    c, d = tl.arange(0, C), i_slice * BK + tl.arange(0, BK)
    i, j = c[:, None], c[None, :]

    # Through the state: q_in reads it, k_in recalls from it, k_out writes to it and the chunk's decay scales it.
    dq_in = tl.zeros([C, BK], tl.float32)
    minus_dk_in = tl.zeros([C, BK], tl.float32)
    dk_out = tl.zeros([C, BK], tl.float32)
    d_decay = tl.zeros([BK], tl.float32)
    i_seq = sequence_of(i_state // HV, table, N, T, C)
    _batch, _start, length, first_chunk = locate_sequence(i_seq, table, N, T, C)
    before = (i_state // HV - first_chunk) * C  # tokens of this sequence
    m_state = (d < K) & (before < length)  # An unused slot holds no state.
    for first in range(0, V, BV):
        d_v = first + tl.arange(0, BV)
        S_t = load_columns(states, i_state * K + d, m_state, d_v, V)
        dS_t = load_columns(d_states, i_state * K + d, m_state, d_v, V)
        dq_in = dot(load_tokens(do, i_batch, t, m_t, i_head, d_v, V), S_t, dq_in, PRECISION)
        minus_dk_in = dot(load_rows(dR, rows, m_t, d_v, V), S_t, minus_dk_in, PRECISION)
        dk_out = dot(load_rows(D, rows, m_t, d_v, V), dS_t, dk_out, PRECISION)
        # In a short sequence this term is most of ddt_bias, and rounded states would be most of its error.
        mask = (d_v[:, None] < V) & m_state[None, :]
        wide_S = in_fp32(S_t, initial, before == 0, i_seq, i_head, d, d_v, mask)
        d_decay += tl.sum(wide_S * in_fp32(dS_t, d_final, before + C >= length, i_seq, i_head, d, d_v, mask), 0)

    beta = tl.load(scalars + rows * 3, mask=m_t, other=0.0)[:, None]
    q_factor = tl.load(scalars + rows * 3 + 1, mask=m_t, other=0.0)[:, None]
    k_factor = tl.load(scalars + rows * 3 + 2, mask=m_t, other=0.0)[:, None]
    b_q = load_tokens(q, i_batch, t, m_t, i_head // GROUP, d, K) * q_factor
    b_k = load_tokens(k, i_batch, t, m_t, i_head // GROUP, d, K) * k_factor
    raw = load_tokens(g, i_batch, t, m_t, i_head, d, K)
    b_g, by_raw, by_A_log = log_decay(raw, A_log, dt_bias, lower_bound, i_head, d, K, GATE)
    b_g = tl.where(m_t[:, None], b_g, 0.0)
    high, low = split_gate(b_g)

    since_start = decay_over(j <= i, high, low, DTYPE)
    b_dq = dq_in * since_start
    b_dk = -minus_dk_in * since_start
    tl.store(dbeta_parts + rows * PARTS + i_slice, tl.sum(b_dk * b_k, 1), mask=m_t)
    b_dk *= beta
    b_dg = tl.zeros([C, BK], tl.float32) + (d_decay * tl.exp(tl.sum(b_g, 0)))[None, :]
    b_dg = add_to_gates(i <= j, b_dq * b_q + b_dk * b_k, b_dg, DTYPE, PRECISION)
    dk_out *= decay_over(j > i, high, low, DTYPE)
    b_dk += dk_out
    b_dg = add_to_gates(i > j, dk_out * b_k, b_dg, DTYPE, PRECISION)

    # Through the scores. The diagonal of Aqk has no decay, so it must stay out of dg, where it would only cancel.
    diagonal = tl.load(dAqk + rows * C + c, mask=m_t, other=0.0).to(tl.float32)[:, None]
    b_dq += diagonal * b_k
    b_dk += diagonal * b_q
    b_dAqk, dAqk_t = load_rows(dAqk, rows, m_t, c, C), load_columns(dAqk, rows, m_t, c, C)
    dAkk_both = load_rows(dAkk, rows, m_t, c, C) + load_columns(dAkk, rows, m_t, c, C)  # The two do not overlap.
    zero = tl.zeros([C, C], DTYPE)
    for level in range(LEVELS):
        decay = decay_over(to_middle(i, j, level), high, low, DTYPE)
        q_mid, k_mid = (b_q * decay).to(DTYPE), (b_k * decay).to(DTYPE)
        pairs = parts_at(i, j, level)
        dq_level = dot(tl.where(pairs, b_dAqk, zero), k_mid, None, PRECISION) * decay
        dk_level = dot(tl.where(pairs, dAkk_both, zero), k_mid, None, PRECISION)
        dk_level = dot(tl.where(pairs, dAqk_t, zero), q_mid, dk_level, PRECISION) * decay
        b_dq += dq_level
        b_dk += dk_level
        b_dg = add_to_gates(to_middle(j, i, level), dq_level * b_q + dk_level * b_k, b_dg, DTYPE, PRECISION)

    store_rows(dq, rows, m_t, d, K, b_dq)
    store_rows(dk, rows, m_t, d, K, b_dk)
    b_dg = tl.where(m_t[:, None], b_dg, 0.0)
    store_rows(dg, (i_batch * T + t) * HV + i_head, m_t, d, K, b_dg * by_raw)
    if GATE != "given":  # Sums per chunk, which the launcher adds in a fixed order: atomics would not be repeatable.
        tl.store(gate_sums + i_state * 2 * K + d, tl.sum(b_dg * by_A_log, 0), mask=d < K)
        tl.store(gate_sums + i_state * 2 * K + K + d, tl.sum(b_dg * by_raw, 0), mask=d < K)
