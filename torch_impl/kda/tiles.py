"""Loads and stores for the layouts that the KDA kernels share.

A caller's tensor arrives as a view, `(pointer, *strides)`, and is read in place. Results are dense. Scratch is one
whole block of rows for each chunk and head, zero past a sequence's end, so it needs no mask on its tokens. Every offset
between blocks is int64: one tensor can hold more than 2^31 elements.
"""

import triton
import triton.language as tl


@triton.jit
def load_tokens(view: tl.tuple, tokens: tl.tuple, i_head: tl.tensor, d: tl.tensor, D: tl.constexpr):
    """A tile [tokens, channels] of one head, zero outside the tensor."""
    i_batch, first, m_t = tokens
    p = view[0] + (i_batch * view[1] + first * view[2] + i_head * view[3])
    p += tl.arange(0, m_t.shape[0]).to(tl.int64)[:, None] * view[2] + d[None, :].to(tl.int64) * view[4]
    return tl.load(p, mask=m_t[:, None] & (d[None, :] < D), other=0.0)


@triton.jit
def load_scalars(view: tl.tuple, tokens: tl.tuple, i_head: tl.tensor):
    """One value a token of one head, in fp32."""
    i_batch, first, m_t = tokens
    t = first + tl.arange(0, m_t.shape[0])
    return tl.load(view[0] + i_batch * view[1] + t * view[2] + i_head * view[3], mask=m_t, other=0.0).to(tl.float32)


@triton.jit
def store_tokens(
    p: tl.tensor,
    tokens: tl.tuple,
    T: tl.tensor,
    i_head: tl.tensor,
    H: tl.tensor,
    d: tl.tensor,
    D: tl.constexpr,
    x: tl.tensor,
):
    """Store a tile [tokens, channels] of one head in a dense result [B, T, H, D]."""
    i_batch, first, m_t = tokens
    p += ((i_batch * T + first) * H + i_head) * D
    p += tl.arange(0, m_t.shape[0]).to(tl.int64)[:, None] * H * D + d[None, :]
    tl.store(p, x.to(p.dtype.element_ty), mask=m_t[:, None] & (d[None, :] < D))


@triton.jit
def in_block(p: tl.tensor, i_block: tl.tensor, r: tl.tensor, R: tl.constexpr, d: tl.tensor, D: tl.constexpr):
    """Pointers to p[i_block, r, d] in blocks of [R, D], and their mask."""
    return p + i_block * (R * D) + (r[:, None] * D + d[None, :]), (r[:, None] < R) & (d[None, :] < D)


@triton.jit
def load_block(p: tl.tensor, i_block: tl.tensor, r: tl.tensor, R: tl.constexpr, d: tl.tensor, D: tl.constexpr):
    pointers, mask = in_block(p, i_block, r, R, d, D)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_block(
    p: tl.tensor, i_block: tl.tensor, r: tl.tensor, R: tl.constexpr, d: tl.tensor, D: tl.constexpr, x: tl.tensor
):
    pointers, mask = in_block(p, i_block, r, R, d, D)
    tl.store(pointers, x.to(p.dtype.element_ty), mask=mask)


@triton.jit
def state_pointers(view: tl.tuple, i_seq: tl.tensor, i_head: tl.tensor, d_k: tl.tensor, d_v: tl.tensor):
    """Pointers to view[i_seq, i_head, d_k, d_v] as a tile [V, K]. A state with V first only has other strides."""
    p = view[0] + i_seq * view[1] + i_head * view[2]
    return p + d_k[None, :].to(tl.int64) * view[3] + d_v[:, None].to(tl.int64) * view[4]
