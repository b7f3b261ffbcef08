"""The last step of the backward: sum over grouped value heads, then go back through the L2 norm and beta's sigmoid."""

import triton
import triton.language as tl

from .gate import inverse_norm, write_strength
from .sequences import locate_chunk
from .tiles import load_block, load_scalars, load_tokens, store_tokens


@triton.jit
def through_norm(x: tl.tensor, dy: tl.tensor):
    """The gradient of x [tokens, K], given that of x / |x|."""
    factor = inverse_norm(x, 1)[:, None]
    y = x * factor
    return (dy - y * tl.sum(dy * y, 1)[:, None]) * factor


@triton.jit(do_not_specialize=["N", "T"])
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
    H: tl.tensor,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    ALL_K: tl.constexpr,
    PARTS: tl.constexpr,
    ALL_PARTS: tl.constexpr,
    L2NORM: tl.constexpr,
    BETA_MAX: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    i_key_head = pid % H
    tokens = locate_chunk(pid // H, table, N, T, C)
    i_batch, first, m_t = tokens
    c, d = tl.arange(0, C), tl.arange(0, ALL_K)

    b_dq = tl.zeros([C, ALL_K], tl.float32)
    b_dk = tl.zeros([C, ALL_K], tl.float32)
    for member in range(GROUP):
        i_head = i_key_head * GROUP + member
        i_block = pid * GROUP + member
        b_dq += load_block(dq_heads, i_block, c, C, d, K)
        b_dk += load_block(dk_heads, i_block, c, C, d, K)
        _beta, slope = write_strength(load_scalars(beta, tokens, i_head), BETA_MAX)
        b_dbeta = tl.sum(load_block(dbeta_parts, i_block, tl.arange(0, ALL_PARTS), PARTS, c, C), 0) * slope
        tl.store(dbeta + (i_batch * T + first + c) * H * GROUP + i_head, b_dbeta.to(dbeta.dtype.element_ty), mask=m_t)

    if L2NORM:
        b_dq = through_norm(load_tokens(q, tokens, i_key_head, d, K), b_dq)
        b_dk = through_norm(load_tokens(k, tokens, i_key_head, d, K), b_dk)
    store_tokens(dq, tokens, T, i_key_head, H, d, K, b_dq * scale)
    store_tokens(dk, tokens, T, i_key_head, H, d, K, b_dk)
