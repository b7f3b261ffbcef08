"""Backward through the solve, per chunk: dv, and the gradients of the two score matrices.

D = M^-1 R with R = beta * (v - (k * exp(G)) S). So dR = M^-T dD and dM = -dR D^T: W and U need no gradient.
"""

import triton
import triton.language as tl

from ..tile_math import dot
from .scaled import DR_UNITS, inverse_unit, unit_pointers
from .sequences import locate_chunk
from .tiles import in_block, load_block, load_tokens, store_block, store_tokens


@triton.jit
def mirrored(x: tl.tensor, c: tl.tensor):
    """The lower triangle of x on both sides of the diagonal."""
    return tl.where(c[None, :] <= c[:, None], x, tl.trans(x))


@triton.jit(do_not_specialize=["N", "T"])
def grad_values_kernel(
    v: tl.tuple,
    do: tl.tuple,
    scalars: tl.tensor,
    Akk: tl.tensor,
    inverse: tl.tensor,
    D: tl.tensor,
    dD: tl.tensor,
    of_blocks: tl.tensor,
    units: tl.tensor,
    d_units: tl.tensor,
    dR: tl.tensor,
    dv: tl.tensor,
    dAqk: tl.tensor,
    dAkk: tl.tensor,
    dbeta_parts: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    V: tl.constexpr,
    C: tl.constexpr,
    BV: tl.constexpr,
    PARTS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    DTYPE: tl.constexpr = dAqk.dtype.element_ty
    i_block = tl.program_id(0).to(tl.int64)
    i_head = i_block % HV
    tokens = locate_chunk(i_block // HV, table, N, T, C)
    c = tl.arange(0, C)
    beta = tl.load(scalars + i_block * 3 * C + c)
    inverse_t = tl.trans(load_block(inverse, i_block, c, C, c, C))

    b_dAqk = tl.zeros([C, C], tl.float32)
    minus_dM = tl.zeros([C, C], tl.float32)
    dbeta = tl.zeros([C], tl.float32)
    for first in range(0, V, BV):
        d = first + tl.arange(0, BV)
        b_dR = dot(inverse_t, load_block(dD, i_block, c, C, d, V), None, PRECISION)
        stored = b_dR
        if units is not None:
            dD_unit = tl.load(unit_pointers(d_units, i_block, d, V)[1], mask=d < V, other=0.0)
            dR_unit = (dD_unit * (inverse_unit(of_blocks, i_block) * DR_UNITS))[None, :]
            stored = b_dR * (1 / DR_UNITS)
            b_dR = stored * dR_unit
        store_block(dR, i_block, c, C, d, V, stored)
        store_tokens(dv, tokens, T, i_head, HV, d, V, b_dR * beta[:, None])
        # The three terms of dbeta cancel on repeated keys, so all must see dR rounded alike.
        rounded = stored.to(dR.dtype.element_ty)
        if units is not None:  # A sum over V cannot leave them out, so it is in tf32, which holds these values exactly.
            rounded *= dR_unit
        dbeta += tl.sum(rounded.to(tl.float32) * load_tokens(v, tokens, i_head, d, V).to(tl.float32), 1)
        D_t = tl.trans(load_block(D, i_block, c, C, d, V))
        if units is not None:
            D_t *= tl.load(unit_pointers(units, i_block, d, V)[1], mask=d < V, other=0.0)[:, None]
        b_dAqk = dot(load_tokens(do, tokens, i_head, d, V).to(DTYPE), D_t, b_dAqk, PRECISION)
        minus_dM = dot(rounded, D_t, minus_dM, PRECISION)

    dM = -minus_dM  # Only what lies below the diagonal counts.
    to_the_diagonal = c[None, :] // 16 <= c[:, None] // 16  # The blocks above it may be unwritten.
    dbeta += tl.sum(dM * tl.load(in_block(Akk, i_block, c, C, c, C)[0], mask=to_the_diagonal, other=0.0), 1)
    tl.store(dbeta_parts + (i_block * PARTS + PARTS - 1) * C + c, dbeta)
    store_block(dAqk, i_block, c, C, c, C, mirrored(b_dAqk.to(DTYPE), c))
    store_block(dAkk, i_block, c, C, c, C, mirrored((dM * beta[:, None]).to(DTYPE), c))
