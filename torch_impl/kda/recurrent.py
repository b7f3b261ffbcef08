"""The recurrence, token by token, in fp32. For decoding: the state is read once and written once."""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import ceil_div, strided, tile_for
from .gate import gate_parameters, inverse_norm, log_decay, write_strength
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


@triton.jit(do_not_specialize=["T"])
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
    scale: tl.tensor,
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
):
    pid = tl.program_id(0).to(tl.int64)
    slices = tl.cdiv(V, BV)
    i_seq, i_head = pid // slices // HV, pid // slices % HV
    d_k = tl.arange(0, ALL_K)
    d_v = tl.program_id(0) % slices * BV + tl.arange(0, BV)
    m_state = (d_v[:, None] < V) & (d_k[None, :] < K)
    if cu_seqlens is None:
        i_batch, start, end = i_seq, i_seq * 0, i_seq * 0 + T
    else:
        i_batch = i_seq * 0
        start = tl.maximum(tl.load(cu_seqlens + i_seq).to(tl.int64), 0)
        end = tl.minimum(tl.load(cu_seqlens + i_seq + 1).to(tl.int64), T)

    S = tl.zeros([BV, ALL_K], tl.float32)
    if initial is not None:
        S = tl.load(state_pointers(initial, i_seq, i_head, d_k, d_v), mask=m_state, other=0.0)
    parameters = gate_parameters(A_log, dt_bias, i_head, d_k, K)
    for step in range(end - start):
        t = start + step
        b_q = load_token(q, i_batch, t, i_head // GROUP, d_k, K)
        b_k = load_token(k, i_batch, t, i_head // GROUP, d_k, K)
        b_v = load_token(v, i_batch, t, i_head, d_v, V)
        raw = load_token(g, i_batch, t, i_head, d_k, K)
        b_g = log_decay(raw, parameters, lower_bound, GATE)
        logit = tl.load(beta[0] + i_batch * beta[1] + t * beta[2] + i_head * beta[3]).to(tl.float32)
        b_beta, _slope = write_strength(logit, BETA_MAX)
        if L2NORM:
            b_q *= inverse_norm(b_q, 0)
            b_k *= inverse_norm(b_k, 0)
        S *= decay_factor(b_g)[None, :]
        S += b_k[None, :] * (b_beta * (b_v - tl.sum(S * b_k[None, :], 1)))[:, None]
        b_o = tl.sum(S * b_q[None, :], 1) * scale
        tl.store(o + ((i_batch * T + t) * HV + i_head) * V + d_v, b_o.to(o.dtype.element_ty), mask=d_v < V)
    if final is not None:
        tl.store(state_pointers(final, i_seq, i_head, d_k, d_v), S, mask=m_state)


def recurrent(p: Problem) -> tuple[Tensor, Tensor]:
    B, T, H, HV, K, V = p.sizes
    cu_seqlens = None if p.cu_seqlens is None else p.cu_seqlens.contiguous()
    N = B if cu_seqlens is None else cu_seqlens.shape[0] - 1
    o, final = p.new_like(p.v), p.new_state(p.output_final_state)
    BV = tile_for(V, 32)
    recurrent_kernel[(N * HV * ceil_div(V, BV),)](
        strided(p.q), strided(p.k), strided(p.v), strided(p.beta), *p.gate_arguments,
        p.state_view(p.initial_state), p.state_view(final), o, cu_seqlens, p.scale, T, HV,
        GROUP=HV // H, K=K, V=V, ALL_K=tile_for(K), BV=BV, L2NORM=p.l2norm, GATE=p.gate, BETA_MAX=p.beta_max,
        num_warps=ceil_div(K, 128), num_stages=1,  # One warp needs no barrier: 10% faster than four on an H200.
    )  # fmt: skip
    return o, final
