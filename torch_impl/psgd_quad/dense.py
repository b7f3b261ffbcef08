"""The update of a dense factor. cuBLAS does the products; the kernels here do all that lies between them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import ceil_div, tile_for
from .draws import PROBE_ROWS, Key, normal
from .elementwise import locate_tile
from .lipschitz import step_size

_TINY = tl.constexpr(2.0**-126)  # the smallest normal number of fp32 and of bf16


@triton.jit
def rescale_kernel(A: tl.tensor, top: tl.tensor, norms: tl.tensor, n: tl.tensor, BR: tl.constexpr, ALL_N: tl.constexpr):
    """Divide A by its largest diagonal entry, in place, and note each row's squared norm."""
    pid = tl.program_id(0).to(tl.int64)
    i_param, r = pid // tl.cdiv(n, BR), pid % tl.cdiv(n, BR) * BR + tl.arange(0, BR)
    d = tl.arange(0, ALL_N)[None, :]
    p, mask = A + (i_param * n + r[:, None]) * n + d, (r[:, None] < n) & (d < n)
    rows = tl.load(p, mask=mask, other=0.0).to(tl.float32) / (tl.load(top + i_param).to(tl.float32) + _TINY)
    tl.store(p, rows.to(A.dtype.element_ty), mask=mask)
    tl.store(norms + i_param * n + r, tl.sum(rows * rows, 1), mask=r < n)


@triton.jit
def locate_probes(n: tl.tensor, ROWS: tl.constexpr, BR: tl.constexpr, ALL_N: tl.constexpr):
    """This program's parameter, its rows' indices within that parameter's probes [BR, ALL_N], and their mask."""
    r = tl.program_id(0) % (ROWS // BR) * BR + tl.arange(0, BR)
    d = tl.arange(0, ALL_N)[None, :]
    return tl.program_id(0).to(tl.int64) // (ROWS // BR), r[:, None] * n + d, d < n


@triton.jit(do_not_specialize=["seed", "step", "stream"])
def probe_kernel(
    A: tl.tensor,
    norms: tl.tensor,
    V: tl.tensor,
    seed: tl.tensor,
    step: tl.tensor,
    positions: tl.tensor,
    stream: tl.tensor,
    n: tl.tensor,
    ROWS: tl.constexpr,
    BR: tl.constexpr,
    ALL_N: tl.constexpr,
):
    """Start the power iteration from random rows, each turned towards A's longest row and added to it."""
    i_param, index, mask = locate_probes(n, ROWS, BR, ALL_N)
    d = tl.arange(0, ALL_N)
    longest = tl.argmax(tl.load(norms + i_param * n + d, mask=d < n, other=0.0), 0) % n  # Among NaNs, padding can win.
    a = tl.load(A + (i_param * n + longest) * n + d, mask=d < n, other=0.0).to(tl.float32)[None, :]
    v = normal(seed, step, tl.load(positions + i_param), stream, index)
    along = tl.sum(v * a, 1)[:, None]
    v = a + tl.where(along > 0, v, tl.where(along < 0, -v, 0.0))
    tl.store(V + i_param * ROWS * n + index, v.to(V.dtype.element_ty), mask=mask)


@triton.jit
def unit_rows_kernel(V: tl.tensor, n: tl.tensor, ROWS: tl.constexpr, BR: tl.constexpr, ALL_N: tl.constexpr):
    i_param, index, mask = locate_probes(n, ROWS, BR, ALL_N)
    v = tl.load(V + i_param * ROWS * n + index, mask=mask, other=0.0).to(tl.float32)
    v /= tl.sqrt(tl.sum(v * v, 1))[:, None] + _TINY
    tl.store(V + i_param * ROWS * n + index, v.to(V.dtype.element_ty), mask=mask)


@triton.jit
def bound_kernel(
    V: tl.tensor,
    top: tl.tensor,
    unit: tl.tensor,
    L: tl.tensor,
    shares: tl.tensor,
    n: tl.tensor,
    c: tl.tensor,
    betaL: tl.tensor,
    rest: tl.tensor,
    lr: tl.tensor,
    ROWS: tl.constexpr,
    BN: tl.constexpr,
):
    """Finish the norm bound, advance L, and note what multiplies the rescaled A and the identity in h (A - c I)."""
    i_param = tl.program_id(0).to(tl.int64)
    total = tl.zeros([ROWS, BN], tl.float32)
    for first in range(0, n, BN):
        d = first + tl.arange(0, BN)[None, :]
        v = tl.load(V + (i_param * ROWS + tl.arange(0, ROWS)[:, None]) * n + d, mask=d < n, other=0.0).to(tl.float32)
        total += v * v
    scale = (tl.load(top + i_param).to(tl.float32) + _TINY).to(tl.float64) * tl.load(unit + i_param)
    h = step_size(L + i_param, scale * tl.sqrt(tl.max(tl.sum(total, 1), 0).to(tl.float64)), c, betaL, rest, lr)
    tl.store(shares + 2 * i_param, (h * scale).to(tl.float32))
    tl.store(shares + 2 * i_param + 1, (h * c).to(tl.float32))


@triton.jit
def excess_kernel(A: tl.tensor, shares: tl.tensor, n: tl.tensor, BN: tl.constexpr):
    """Replace the rescaled A with h (A - c I)."""
    i_param, i, j, mask = locate_tile(n, n, BN, BN)
    p = A + (i_param * n + i) * n + j
    b_A = tl.load(p, mask=mask, other=0.0).to(tl.float32) * tl.load(shares + 2 * i_param)
    tl.store(p, (b_A - tl.where(i == j, tl.load(shares + 2 * i_param + 1), 0.0)).to(A.dtype.element_ty), mask=mask)


@triton.jit
def symmetric_kernel(x: tl.tensor, out: tl.tensor, n: tl.tensor, BN: tl.constexpr):
    i_param, i, j, mask = locate_tile(n, n, BN, BN)
    here = tl.load(x + (i_param * n + i) * n + j, mask=mask, other=0.0).to(tl.float32)
    mirror = tl.load(x + (i_param * n + j) * n + i, mask=mask, other=0.0).to(tl.float32)
    tl.store(out + (i_param * n + i) * n + j, (0.5 * (here + mirror)).to(out.dtype.element_ty), mask=mask)


def update_dense(y: Tensor, unit: Tensor, Q: Tensor, L: Tensor, betaL: float, lr: float, key: Key, axis: int) -> None:
    """Fit Q [batch, n, n] and L [batch], in place, to y [batch, outer, n, inner], whose squares are in `unit`."""
    batch, outer, n, inner = y.shape
    Z = y.transpose(1, 2).reshape(batch, n, outer * inner)  # A view, for the first axis and for the last.
    A = torch.bmm(Z, Z.mT)
    top = A.diagonal(dim1=1, dim2=2).amax(1)

    ALL_N = tile_for(n)
    BR = min(PROBE_ROWS, max(1, 2048 // ALL_N))
    rows = {"BR": BR, "ALL_N": ALL_N, "num_warps": 4 if ALL_N <= 4096 else 16}
    norms, V = y.new_empty((batch, n), dtype=torch.float32), y.new_empty((batch, PROBE_ROWS, n))
    rescale_kernel[(batch * ceil_div(n, BR),)](A, top, norms, n, **rows)
    probe_kernel[(batch * PROBE_ROWS // BR,)](A, norms, V, *key, 1 + axis, n, PROBE_ROWS, **rows)
    for _ in range(2):
        V = torch.bmm(V, A)
        unit_rows_kernel[(batch * PROBE_ROWS // BR,)](V, n, PROBE_ROWS, **rows)
        V = torch.bmm(V, A)
    shares = y.new_empty((batch, 2), dtype=torch.float32)
    bound_kernel[(batch,)](V, top, unit, L, shares, n, float(outer * inner), betaL, 1 - betaL, lr, PROBE_ROWS, 128)

    # F = I - E is never formed: in bf16, its diagonal would lose most of E.
    tiles = (batch * ceil_div(n, 64) ** 2,)
    excess_kernel[tiles](A, shares, n, 64)
    half = torch.baddbmm(Q, A, Q, alpha=-1)
    symmetric_kernel[tiles](torch.baddbmm(half, half, A, alpha=-1), Q, n, 64)
