"""The recurrence, token by token, in fp32. For decoding: the state is read once and written once."""

import triton
import triton.language as tl

from ..buffers import Array
from ..launch import ceil_div, strided, tile_for
from .gate import gate_parameters, inverse_norm, log_decay, write_strength
from .pools import load_initial_state, pool_arguments, slot_of
from .problem import Problem
from .tiles import state_pointers


@triton.jit
def load_token(view: tl.tuple, i_batch: tl.tensor, t: tl.tensor, i_head: tl.tensor, d: tl.tensor, D: tl.constexpr):
    p = view[0] + i_batch * view[1] + t * view[2] + i_head * view[3] + d.to(tl.int64) * view[4]
    return tl.load(p, mask=d < D, other=0.0).to(tl.float32)


@triton.jit
def decay_factor(g: tl.tensor):
    # The hardware's exp errs by an ulp or two, and not at random. A slow gate applies that error a thousand times.
    series = 1.0 + g * (1.0 + g * (1 / 2 + g * (1 / 6 + g * (1 / 24 + g * (1 / 120)))))
    return tl.where(tl.abs(g) < 0.1, series, tl.exp(g))


@triton.jit(do_not_specialize=["width", "pool_size", "N", "T"])
def recurrent_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    beta: tl.tuple,
    g: tl.tuple,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    lower_bound: tl.tensor,
    initial: tl.tuple,
    final: tl.tuple,
    o: tl.tensor,
    cu_seqlens: tl.tensor,
    slots: tl.tuple,
    width: tl.tensor,
    pool_size: tl.tensor,
    accepted: tl.tensor,
    has_initial: tl.tensor,
    scale: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    ALL_K: tl.constexpr,
    BV: tl.constexpr,
    L2NORM: tl.constexpr,
    GATE: tl.constexpr,
    BETA_MAX: tl.constexpr,
    WRITES: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    slices = tl.cdiv(V, BV)
    i_seq, i_head = pid // slices // HV, pid // slices % HV
    d_k = tl.arange(0, ALL_K)
    d_v = tl.program_id(0) % slices * BV + tl.arange(0, BV)
    m_state = (d_v[:, None] < V) & (d_k[None, :] < K)
    if cu_seqlens is None:
        i_batch, start, end = i_seq, i_seq * 0, i_seq * 0 + T
    else:  # The tokens after the last sequence count as one more, of padding.
        i_batch = i_seq * 0
        start = tl.maximum(tl.load(cu_seqlens + i_seq).to(tl.int64), 0)
        end = tl.minimum(tl.load(cu_seqlens + i_seq + 1, mask=i_seq < N, other=T).to(tl.int64), T)
    p_o = o + (i_batch * T * HV + i_head) * V + d_v

    source = tl.where(i_seq < N, i_seq, -1)
    if slots is not None:
        if i_seq < N:
            column = 0 if accepted is None else tl.load(accepted + i_seq).to(tl.int64) - 1
            source = slot_of(slots, width, pool_size, i_seq, column)
    if source < 0:
        for step in range(end - start):
            tl.store(p_o + (start + step) * HV * V, tl.zeros([BV], o.dtype.element_ty), mask=d_v < V)
        return
    if WRITES == "in place":
        if end <= start:  # Its slot may be a stale one, which another sequence is updating.
            return

    S = load_initial_state(initial, has_initial, i_seq, source, i_head, d_k, d_v, m_state)
    parameters = gate_parameters(A_log, dt_bias, i_head, d_k, K)
    for step in range(end - start):
        t = start + step
        b_q = load_token(q, i_batch, t, i_head // GROUP, d_k, K)
        b_k = load_token(k, i_batch, t, i_head // GROUP, d_k, K)
        b_v = load_token(v, i_batch, t, i_head, d_v, V)
        raw = load_token(g, i_batch, t, i_head, d_k, K)
        b_g = log_decay(raw, parameters, lower_bound, GATE)
        if len(beta) == 5:
            logit = load_token(beta, i_batch, t, i_head, d_v, V)
        else:
            logit = tl.load(beta[0] + i_batch * beta[1] + t * beta[2] + i_head * beta[3]).to(tl.float32)
        b_beta, _slope = write_strength(logit, BETA_MAX)
        if L2NORM:
            b_q *= inverse_norm(b_q, 0)
            b_k *= inverse_norm(b_k, 0)
        S *= decay_factor(b_g)[None, :]
        S += b_k[None, :] * (b_beta * (b_v - tl.sum(S * b_k[None, :], 1)))[:, None]
        b_o = tl.sum(S * b_q[None, :], 1) * scale
        tl.store(p_o + t * HV * V, b_o.to(o.dtype.element_ty), mask=d_v < V)
        if WRITES == "each token":
            slot = slot_of(slots, width, pool_size, i_seq, t - start)
            if slot >= 0:
                tl.store(state_pointers(final, slot, i_head, d_k, d_v), S.to(final[0].dtype.element_ty), mask=m_state)
    if WRITES != "each token" and final is not None:
        target = state_pointers(final, source if WRITES == "in place" else i_seq, i_head, d_k, d_v)
        tl.store(target, S.to(final[0].dtype.element_ty), mask=m_state)


def recurrent(p: Problem) -> tuple[Array, Array]:
    (_, T, H, HV, K, V), N = p.sizes, p.sequences
    o, final, BV = p.output(p.v.dtype), p.final_state(), tile_for(V, 32)
    per_token = p.slots is not None and p.slots.ndim == 2
    p.plan.launch(
        recurrent_kernel, (N if p.cu_seqlens is None else N + 1) * HV * ceil_div(V, BV),
        strided(p.q), strided(p.k), strided(p.v), strided(p.beta), *p.gate_arguments, p.state_view(p.initial_state),
        p.state_view(final), o, p.cu_seqlens, *pool_arguments(p), p.accepted, p.has_initial_state, p.scale, N, T, HV,
        GROUP=HV // H, K=K, V=V, ALL_K=tile_for(K), BV=BV, L2NORM=p.l2norm, GATE=p.gate, BETA_MAX=p.beta_max,
        WRITES=("each token" if per_token else "in place") if p.in_place else "new states",
        num_warps=ceil_div(tile_for(K), 128), num_stages=1,  # One warp needs no barrier: 10% faster than four.
    )  # fmt: skip
    return o, final
