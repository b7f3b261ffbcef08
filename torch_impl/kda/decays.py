"""The first stage, per chunk and slice of K: the activations, and q and k decayed to a chunk's two ends."""

import triton
import triton.language as tl

from .gate import gate_parameters, inverse_norm, log_decay, write_strength
from .sequences import locate_chunk
from .spans import halvings_needed, row_numbers, since_start, split_gate, store_gates, until_end
from .tiles import load_scalars, load_tokens, store_block


@triton.jit(do_not_specialize=["N", "T"])
def norms_kernel(
    q: tl.tuple,
    k: tl.tuple,
    scalars: tl.tensor,
    scale: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    ALL_K: tl.constexpr,
    C: tl.constexpr,
):
    """Store the factors that scale q and k. A slice of K that is not the whole cannot find them."""
    i_block, d = tl.program_id(0).to(tl.int64), tl.arange(0, ALL_K)
    tokens, i_head = locate_chunk(i_block // HV, table, N, T, C), i_block % HV // GROUP
    p = scalars + i_block * 3 * C + tl.arange(0, C)
    tl.store(p + C, scale * inverse_norm(load_tokens(q, tokens, i_head, d, K), 1))
    tl.store(p + 2 * C, inverse_norm(load_tokens(k, tokens, i_head, d, K), 1))


@triton.jit(do_not_specialize=["N", "T", "trace"])
def decays_kernel(
    q: tl.tuple,
    k: tl.tuple,
    beta: tl.tuple,
    g: tl.tuple,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    lower_bound: tl.tensor,
    out: tl.tuple,
    scale: tl.tensor,
    trace: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    LEVELS: tl.constexpr,
    BK: tl.constexpr,
    L2NORM: tl.constexpr,
    NORMS_ARE_STORED: tl.constexpr,
    GATE: tl.constexpr,
    BETA_MAX: tl.constexpr,
    PRECISION: tl.constexpr,
):
    DTYPE: tl.constexpr = out.q_in.dtype.element_ty
    i_block, i_slice = tl.program_id(0).to(tl.int64) // tl.cdiv(K, BK), tl.program_id(0) % tl.cdiv(K, BK)
    i_head = i_block % HV
    tokens = locate_chunk(i_block // HV, table, N, T, C)
    c, d = tl.arange(0, C), i_slice * BK + tl.arange(0, BK)
    raw_g, parameters = load_tokens(g, tokens, i_head, d, K), gate_parameters(A_log, dt_bias, i_head, d, K)
    b_q, b_k = load_tokens(q, tokens, i_head // GROUP, d, K), load_tokens(k, tokens, i_head // GROUP, d, K)
    b_beta, _slope = write_strength(load_scalars(beta, tokens, i_head), BETA_MAX)
    q_factor = tl.full([C], scale, tl.float32)
    k_factor = tl.full([C], 1.0, tl.float32)
    if NORMS_ARE_STORED:
        _unwritten, q_factor, k_factor = load_factors(out.scalars, i_block, C)
    elif L2NORM:
        q_factor *= inverse_norm(b_q, 1)
        k_factor *= inverse_norm(b_k, 1)
    if i_slice == 0:
        tl.store(out.scalars + i_block * 3 * C + c, b_beta)
        if not NORMS_ARE_STORED:
            tl.store(out.scalars + (i_block * 3 + 1) * C + c, q_factor)
            tl.store(out.scalars + (i_block * 3 + 2) * C + c, k_factor)

    # Rows past the end must not decay the state, nor channels past K count as steep.
    b_g = tl.where(tokens[2][:, None] & (d[None, :] < K), log_decay(raw_g, parameters, lower_bound, GATE), 0.0)
    tl.store(out.decay + i_block * K + d, tl.exp(tl.sum(b_g, 0)), mask=d < K)
    gates, i = split_gate(b_g, PRECISION), row_numbers(C, BK)
    store_gates(out.gates, i_block, d, gates, K, C, DTYPE)
    tl.store(out.halvings + tl.program_id(0), halvings_needed(i, gates, C, LEVELS))
    decay = since_start(i, gates, C, DTYPE)
    store_block(out.q_in, i_block, c, C, d, K, b_q * decay * q_factor[:, None])
    store_block(out.k_in, i_block, c, C, d, K, b_k * decay * (k_factor * b_beta)[:, None])
    store_block(out.k_out, i_block, c, C, d, K, b_k * until_end(i, gates, C, DTYPE) * k_factor[:, None])
    if trace != 0:  # Storing b_g, in another layout, would make Triton compute the gate twice in every call.
        again = log_decay(load_tokens(g, tokens, i_head, d, K), parameters, lower_bound, GATE)
        store_block(out.g, i_block, c, C, d, K, again)


@triton.jit
def load_factors(scalars: tl.tensor, i_block: tl.tensor, C: tl.constexpr):
    """A chunk's beta, and the factors that scale its q and its k: [C] each."""
    p = scalars + i_block * 3 * C + tl.arange(0, C)
    return tl.load(p), tl.load(p + C), tl.load(p + 2 * C)
