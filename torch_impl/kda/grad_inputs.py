"""The last step of the backward: sum over grouped value heads, then go back through the L2 norm and beta's sigmoid."""

import triton
import triton.language as tl

from .gate import inverse_norm, write_strength
from .sequences import locate_chunk
from .tiles import load_rows, load_scalars, load_tokens, store_rows


@triton.jit
def through_norm(x: tl.tensor, dy: tl.tensor):
    """The gradient of x [tokens, K], given that of x / |x|."""
    factor = inverse_norm(x, 1)[:, None]
    y = x * factor
    return (dy - y * tl.sum(dy * y, 1)[:, None]) * factor


@triton.jit(do_not_specialize=["N", "T", "BT"])
def grad_inputs_kernel(
    q: tl.tuple,
    k: tl.tuple,
    beta: tl.tuple,
    dq_heads: tl.tensor,
    dk_heads: tl.tensor,
    dbeta_parts: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    dbeta: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    BT: tl.tensor,
    H: tl.tensor,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    ALL_K: tl.constexpr,
    PARTS: tl.constexpr,
    L2NORM: tl.constexpr,
    BETA_MAX: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    i_key_head = pid % H
    i_batch, t, m_t = locate_chunk(pid // H, table, N, T, C)
    tokens = i_batch * T + t
    d = tl.arange(0, ALL_K)

    b_dq = tl.zeros([C, ALL_K], tl.float32)
    b_dk = tl.zeros([C, ALL_K], tl.float32)
    for member in range(GROUP):
        i_head = i_key_head * GROUP + member
        rows = i_head * BT + tokens
        b_dq += load_rows(dq_heads, rows, m_t, d, K)
        b_dk += load_rows(dk_heads, rows, m_t, d, K)
        _beta, slope = write_strength(load_scalars(beta, i_batch, t, m_t, i_head), BETA_MAX)
        b_dbeta = tl.sum(load_rows(dbeta_parts, rows, m_t, tl.arange(0, 16), PARTS), 1) * slope
        tl.store(dbeta + tokens * H * GROUP + i_head, b_dbeta.to(dbeta.dtype.element_ty), mask=m_t)

    if L2NORM:
        b_dq = through_norm(load_tokens(q, i_batch, t, m_t, i_key_head, d, K), b_dq)
        b_dk = through_norm(load_tokens(k, i_batch, t, m_t, i_key_head, d, K), b_dk)
    store_rows(dq, tokens * H + i_key_head, m_t, d, K, b_dq * scale)
    store_rows(dk, tokens * H + i_key_head, m_t, d, K, b_dk)
