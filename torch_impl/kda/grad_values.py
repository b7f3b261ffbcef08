"""Backward through the solve, per chunk: dv, and the gradients of the two score matrices.

D = M^-1 R with R = beta * (v - (k * exp(G)) S). So dR = M^-T dD and dM = -dR D^T: W and U need no gradient.
"""

import triton
import triton.language as tl

from ..tile_math import dot
from .sequences import locate_chunk
from .tiles import load_columns, load_rows, load_tokens, store_rows


@triton.jit(do_not_specialize=["N", "T", "BT"])
def grad_values_kernel(
    v: tl.tuple,
    do: tl.tuple,
    scalars: tl.tensor,
    Akk: tl.tensor,
    inverse: tl.tensor,
    D: tl.tensor,
    dD: tl.tensor,
    dR: tl.tensor,
    dv: tl.tensor,
    dAqk: tl.tensor,
    dAkk: tl.tensor,
    dbeta_parts: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    BT: tl.tensor,
    HV: tl.tensor,
    V: tl.constexpr,
    C: tl.constexpr,
    BV: tl.constexpr,
    PARTS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    DTYPE: tl.constexpr = D.dtype.element_ty
    pid = tl.program_id(0).to(tl.int64)
    i_head = pid % HV
    i_batch, t, m_t = locate_chunk(pid // HV, table, N, T, C)
    rows = i_head * BT + i_batch * T + t
    c = tl.arange(0, C)
    beta = tl.load(scalars + rows * 3, mask=m_t, other=0.0)
    inverse_t = load_columns(inverse, rows, m_t, c, C)

    b_dAqk = tl.zeros([C, C], tl.float32)
    minus_dM = tl.zeros([C, C], tl.float32)
    dbeta = tl.zeros([C], tl.float32)
    for first in range(0, V, BV):
        d = first + tl.arange(0, BV)
        b_dR = dot(inverse_t, load_rows(dD, rows, m_t, d, V), None, PRECISION)
        store_rows(dR, rows, m_t, d, V, b_dR)
        store_rows(dv, (i_batch * T + t) * HV + i_head, m_t, d, V, b_dR * beta[:, None])
        # The three terms of dbeta cancel on repeated keys, so all must see dR rounded alike.
        rounded = b_dR.to(DTYPE)
        dbeta += tl.sum(rounded.to(tl.float32) * load_tokens(v, i_batch, t, m_t, i_head, d, V).to(tl.float32), 1)
        D_t = load_columns(D, rows, m_t, d, V)
        b_dAqk = dot(load_tokens(do, i_batch, t, m_t, i_head, d, V), D_t, b_dAqk, PRECISION)
        minus_dM = dot(rounded, D_t, minus_dM, PRECISION)

    dM = tl.where(c[None, :] < c[:, None], -minus_dM, 0.0)
    dbeta += tl.sum(dM * load_rows(Akk, rows, m_t, c, C), 1)
    tl.store(dbeta_parts + rows * PARTS + PARTS - 1, dbeta, mask=m_t)
    store_rows(dAqk, rows, m_t, c, C, tl.where(c[None, :] <= c[:, None], b_dAqk, 0.0))
    store_rows(dAkk, rows, m_t, c, C, dM * beta[:, None])
