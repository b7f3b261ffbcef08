"""The part of the chunkwise form that needs no state, for all chunks in parallel: gate, scores, solve, W and U."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import MMA_SYNC, dot_precision, strided, tile_for
from ..tile_math import dot
from .gate import inverse_norm, log_decay, write_strength
from .problem import Problem
from .sequences import Chunks, locate_chunk
from .solve import invert
from .spans import decay_over, parts_at, split_gate, to_middle
from .tiles import load_rows, load_scalars, load_tokens, store_rows


class Prepared(NamedTuple):
    """Rows [HV, B * T, ...] in the working dtype, unless noted. G is the running sum of the gate within a chunk."""

    q_in: Tensor  # scale * q * exp(G)
    k_in: Tensor  # beta * k * exp(G); W overwrites it, except in a trace
    k_out: Tensor  # k * exp(G_C - G)
    W: Tensor
    U: Tensor
    Aqk: Tensor
    decay: Tensor  # exp(G_C): fp32 [chunks, HV, K]
    scalars: Tensor  # fp32 [..., 3]: beta, and the factors that scale q and k
    Akk: Tensor  # fp32, before its rows are scaled by beta; empty in a plain forward
    inverse: Tensor  # empty in a plain forward
    g: Tensor  # the log decay in fp32; empty except in a trace


# What to store beyond the forward's needs. It is a run-time value, so that a trace runs the very binary that ships.
FOR_FORWARD, FOR_BACKWARD, FOR_TRACE = 0, 1, 2


@triton.jit(do_not_specialize=["N", "T", "BT", "keep"])
def prepare_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    beta: tl.tuple,
    g: tl.tuple,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    lower_bound: tl.tensor,
    out: tl.tuple,
    table: tl.tensor,
    scale: tl.tensor,
    keep: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    BT: tl.tensor,
    HV: tl.tensor,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    LEVELS: tl.constexpr,
    ALL_K: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    L2NORM: tl.constexpr,
    GATE: tl.constexpr,
    BETA_MAX: tl.constexpr,
    PRECISION: tl.constexpr,
):
    DTYPE: tl.constexpr = out.W.dtype.element_ty
    pid = tl.program_id(0).to(tl.int64)
    i_chunk, i_head = pid // HV, pid % HV
    i_key_head = i_head // GROUP
    i_batch, t, m_t = locate_chunk(i_chunk, table, N, T, C)
    rows = i_head * BT + i_batch * T + t
    c = tl.arange(0, C)
    i, j = c[:, None], c[None, :]

    b_beta, _slope = write_strength(load_scalars(beta, i_batch, t, m_t, i_head), BETA_MAX)
    q_factor = tl.full([C], scale, tl.float32)
    k_factor = tl.full([C], 1.0, tl.float32)
    if L2NORM:
        q_factor *= inverse_norm(load_tokens(q, i_batch, t, m_t, i_key_head, tl.arange(0, ALL_K), K), 1)
        k_factor *= inverse_norm(load_tokens(k, i_batch, t, m_t, i_key_head, tl.arange(0, ALL_K), K), 1)
    tl.store(out.scalars + rows * 3, b_beta, mask=m_t)
    tl.store(out.scalars + rows * 3 + 1, q_factor, mask=m_t)
    tl.store(out.scalars + rows * 3 + 2, k_factor, mask=m_t)

    Aqk = tl.zeros([C, C], tl.float32)
    Akk = tl.zeros([C, C], tl.float32)
    for first in range(0, K, BK):
        d = first + tl.arange(0, BK)
        b_q = load_tokens(q, i_batch, t, m_t, i_key_head, d, K) * q_factor[:, None]
        b_k = load_tokens(k, i_batch, t, m_t, i_key_head, d, K) * k_factor[:, None]
        raw = load_tokens(g, i_batch, t, m_t, i_head, d, K)
        b_g, _by_raw, _by_A_log = log_decay(raw, A_log, dt_bias, lower_bound, i_head, d, K, GATE)
        b_g = tl.where(m_t[:, None], b_g, 0.0)  # Rows past the end must not decay the state.
        if keep > 1:
            store_rows(out.g, rows, m_t, d, K, b_g)
        tl.store(out.decay + pid * K + d, tl.exp(tl.sum(b_g, 0)), mask=d < K)

        high, low = split_gate(b_g)
        since_start = decay_over(j <= i, high, low, DTYPE)
        store_rows(out.q_in, rows, m_t, d, K, b_q * since_start)
        store_rows(out.k_in, rows, m_t, d, K, b_k * since_start * b_beta[:, None])
        store_rows(out.k_out, rows, m_t, d, K, b_k * decay_over(j > i, high, low, DTYPE))

        Aqk += tl.where(i == j, tl.sum(b_q * b_k, 1)[:, None], 0.0)
        for level in range(LEVELS):
            decay = decay_over(to_middle(i, j, level), high, low, DTYPE)
            q_mid, k_mid = (b_q * decay).to(DTYPE), (b_k * decay).to(DTYPE)
            pairs = parts_at(i, j, level)
            Aqk += tl.where(pairs, dot(q_mid, tl.trans(k_mid), None, PRECISION), 0.0)
            Akk += tl.where(pairs, dot(k_mid, tl.trans(k_mid), None, PRECISION), 0.0)

    store_rows(out.Aqk, rows, m_t, c, C, tl.where(j <= i, Aqk, 0.0))
    Akk = tl.where(j < i, Akk, 0.0)
    if keep > 0:
        store_rows(out.Akk, rows, m_t, c, C, Akk)
    inverse = invert(Akk * b_beta[:, None], C, LEVELS, PRECISION).to(DTYPE)
    if keep > 0:
        store_rows(out.inverse, rows, m_t, c, C, inverse)

    tl.debug_barrier()  # Other threads stored the k_in that this one reads.
    for first in range(0, K, BK):
        d = first + tl.arange(0, BK)
        store_rows(out.W, rows, m_t, d, K, dot(inverse, load_rows(out.k_in, rows, m_t, d, K), None, PRECISION))
    for first in range(0, V, BV):
        d = first + tl.arange(0, BV)
        b_v = (load_tokens(v, i_batch, t, m_t, i_head, d, V) * b_beta[:, None]).to(DTYPE)
        store_rows(out.U, rows, m_t, d, V, dot(inverse, b_v, None, PRECISION))


def prepare(p: Problem, chunks: Chunks, keep: int) -> Prepared:
    B, T, H, HV, K, V = p.sizes
    C, single = chunks.size, torch.float32
    W = p.scratch(K)
    out = Prepared(
        q_in=p.scratch(K),
        k_in=p.scratch(K) if keep == FOR_TRACE else W,
        k_out=p.scratch(K),
        W=W,
        U=p.scratch(V),
        Aqk=p.scratch(C),
        decay=p.q.new_empty((chunks.slots, HV, K), dtype=single),
        scalars=p.scratch(3, single),
        Akk=p.scratch(C if keep >= FOR_BACKWARD else 0, single),
        inverse=p.scratch(C if keep >= FOR_BACKWARD else 0),
        g=p.scratch(K if keep == FOR_TRACE else 0, single),
    )
    prepare_kernel[(chunks.slots * HV,)](
        strided(p.q), strided(p.k), strided(p.v), strided(p.beta), *p.gate_arguments, out, chunks.table,
        p.scale, keep, chunks.sequences, T, B * T, HV,
        GROUP=HV // H, K=K, V=V, C=C, LEVELS=C.bit_length() - 1, ALL_K=tile_for(K), BK=tile_for(K, 32),
        BV=tile_for(V, 64), L2NORM=p.l2norm, GATE=p.gate, BETA_MAX=p.beta_max, PRECISION=dot_precision(p.q.dtype),
        num_warps=4, num_stages=1, **MMA_SYNC,
    )  # fmt: skip
    return out
