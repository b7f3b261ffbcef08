"""Backward through the decays and scores, per chunk and slice of K: the gradients of q, k and G."""

import triton
import triton.language as tl

from ..tile_math import dot
from .decays import load_factors
from .scores import scores_backward
from .sequences import locate_chunk, locate_sequence, sequence_of
from .spans import load_gates, load_halvings, row_numbers, since_start, until_end
from .tiles import load_block, load_tokens, state_pointers, store_block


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
            wide = tl.load(state_pointers(exact, i_seq, i_head, d_k, d_v), mask=mask, other=0.0)
    return wide


@triton.jit(do_not_specialize=["N", "T"])
def grad_keys_kernel(
    q: tl.tuple,
    k: tl.tuple,
    do: tl.tuple,
    initial: tl.tuple,
    d_final: tl.tuple,
    scalars: tl.tensor,
    chunk_decay: tl.tensor,
    p_gates: tl.tuple,
    p_halvings: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    D: tl.tensor,
    dR: tl.tensor,
    dAqk: tl.tensor,
    dAkk: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    p_dG: tl.tensor,
    dbeta_parts: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    PARTS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    DTYPE: tl.constexpr = D.dtype.element_ty
    i_slice = tl.program_id(0) % (PARTS - 1)
    i_block = tl.program_id(0).to(tl.int64) // (PARTS - 1)
    i_head = i_block % HV
    tokens = locate_chunk(i_block // HV, table, N, T, C)
    c, d = tl.arange(0, C), i_slice * BK + tl.arange(0, BK)

    i_seq = sequence_of(i_block // HV, table, N, T, C)
    _batch, _start, length, first_chunk = locate_sequence(i_seq, table, N, T, C)
    before = (i_block // HV - first_chunk) * C  # tokens of this sequence
    if before >= length:  # An unused slot holds no state.
        return
    # These arrive while the loop below runs.
    raw_q, raw_k = load_tokens(q, tokens, i_head // GROUP, d, K), load_tokens(k, tokens, i_head // GROUP, d, K)
    gates, halvings = load_gates(p_gates, i_block, d, K, C), load_halvings(p_halvings, i_block, i_slice * BK, K, C)
    beta, q_factor, k_factor = load_factors(scalars, i_block, C)
    whole_decay = tl.load(chunk_decay + i_block * K + d, mask=d < K, other=0.0)
    diagonal = tl.load(dAqk + i_block * C * C + c * (C + 1)).to(tl.float32)[:, None]
    b_dAqk, b_dAkk = load_block(dAqk, i_block, c, C, c, C), load_block(dAkk, i_block, c, C, c, C)

    # Through the state: q_in reads it, k_in recalls from it, k_out writes to it and the chunk's decay scales it.
    dq_in = tl.zeros([C, BK], tl.float32)
    minus_dk_in = tl.zeros([C, BK], tl.float32)
    dk_out = tl.zeros([C, BK], tl.float32)
    d_decay = tl.zeros([BV, BK], tl.float32)
    for first in range(0, V, BV):
        d_v = first + tl.arange(0, BV)
        S_t = load_block(states, i_block, d_v, V, d, K)
        dS_t = load_block(d_states, i_block, d_v, V, d, K)
        dq_in = dot(load_tokens(do, tokens, i_head, d_v, V).to(DTYPE), S_t, dq_in, PRECISION)
        minus_dk_in = dot(load_block(dR, i_block, c, C, d_v, V), S_t, minus_dk_in, PRECISION)
        dk_out = dot(load_block(D, i_block, c, C, d_v, V), dS_t, dk_out, PRECISION)
        # In a short sequence this term is most of ddt_bias, and rounded states would be most of its error.
        mask = (d_v[:, None] < V) & (d[None, :] < K)
        wide_S = in_fp32(S_t, initial, before == 0, i_seq, i_head, d, d_v, mask)
        d_decay += wide_S * in_fp32(dS_t, d_final, before + C >= length, i_seq, i_head, d, d_v, mask)

    i = row_numbers(C, BK)
    b_q, b_k = raw_q * q_factor[:, None], raw_k * k_factor[:, None]
    decay = since_start(i, gates, C, DTYPE)
    b_dq = dq_in * decay
    b_dk = -minus_dk_in * decay
    tl.store(dbeta_parts + (i_block * PARTS + i_slice) * C + c, tl.sum(b_dk * b_k, 1))
    b_dk *= beta[:, None]
    dG = b_dq * b_q + b_dk * b_k
    dk_out *= until_end(i, gates, C, DTYPE)
    b_dk += dk_out
    # The last token's k_out and the diagonal of Aqk have no decay. They stay out of dG, where they would only cancel.
    last = (tl.minimum(length - before, C) - 1).to(tl.int32)
    through_out = tl.where(i < last, dk_out * b_k, 0.0)
    dG_last = tl.sum(through_out, 0) + tl.sum(d_decay, 0) * whole_decay
    dG += tl.where(i == last, dG_last[None, :], -through_out)
    b_dq += diagonal * b_k
    b_dk += diagonal * b_q

    b_dq, b_dk, dG = scores_backward(b_dq, b_dk, dG, b_dAqk, b_dAkk, b_q, b_k, gates, halvings, i, C, PRECISION)
    store_block(dq, i_block, c, C, d, K, b_dq)
    store_block(dk, i_block, c, C, d, K, b_dk)
    store_block(p_dG, i_block, c, C, d, K, dG)
