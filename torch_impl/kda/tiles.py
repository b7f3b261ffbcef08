"""Loads and stores for the layouts that the KDA kernels share.

A caller's tensor arrives as a view, `(pointer, *strides)`, and is read in place. Results and scratch are dense rows.
Every offset is int64: one tensor can hold more than 2^31 elements.
"""

import triton
import triton.language as tl


@triton.jit
def load_tokens(
    view: tl.tuple, i_batch: tl.tensor, t: tl.tensor, m_t: tl.tensor, i_head: tl.tensor, d: tl.tensor, D: tl.constexpr
):
    """view[i_batch, t, i_head, d] as a tile [tokens, channels], zero outside the tensor."""
    p = view[0] + i_batch * view[1] + i_head * view[3]
    p += t[:, None] * view[2] + d[None, :].to(tl.int64) * view[4]
    return tl.load(p, mask=m_t[:, None] & (d[None, :] < D), other=0.0)


@triton.jit
def load_scalars(view: tl.tuple, i_batch: tl.tensor, t: tl.tensor, m_t: tl.tensor, i_head: tl.tensor):
    """view[i_batch, t, i_head] in fp32."""
    return tl.load(view[0] + i_batch * view[1] + t * view[2] + i_head * view[3], mask=m_t, other=0.0).to(tl.float32)


@triton.jit
def load_rows(p: tl.tensor, rows: tl.tensor, m_rows: tl.tensor, d: tl.tensor, D: tl.constexpr):
    return tl.load(p + rows[:, None] * D + d[None, :], mask=m_rows[:, None] & (d[None, :] < D), other=0.0)


@triton.jit
def load_columns(p: tl.tensor, rows: tl.tensor, m_rows: tl.tensor, d: tl.tensor, D: tl.constexpr):
    """The transpose of `load_rows`. Triton 3.6 can miscompile a dot on a tile that was transposed in registers."""
    return tl.load(p + rows[None, :] * D + d[:, None], mask=m_rows[None, :] & (d[:, None] < D), other=0.0)


@triton.jit
def store_rows(p: tl.tensor, rows: tl.tensor, m_rows: tl.tensor, d: tl.tensor, D: tl.constexpr, x: tl.tensor):
    tl.store(p + rows[:, None] * D + d[None, :], x.to(p.dtype.element_ty), mask=m_rows[:, None] & (d[None, :] < D))


@triton.jit
def state_pointers(view: tl.tuple, i_seq: tl.tensor, i_head: tl.tensor, d_k: tl.tensor, d_v: tl.tensor):
    """Pointers to view[i_seq, i_head, d_k, d_v]. A state with V first is the same view with two strides swapped."""
    p = view[0] + i_seq * view[1] + i_head * view[2]
    return p + d_k[:, None].to(tl.int64) * view[3] + d_v[None, :].to(tl.int64) * view[4]
