"""The update of a diagonal factor."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import ceil_div
from .draws import BLOCK
from .lipschitz import step_size


@triton.jit
def axis_energy_kernel(
    y: tl.tensor,
    A: tl.tensor,
    size: tl.tensor,
    inner: tl.tensor,
    c: tl.tensor,
    FIRST_AXIS: tl.constexpr,
    BN: tl.constexpr,
    BC: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    i_param, n = pid // tl.cdiv(size, BN), pid % tl.cdiv(size, BN) * BN + tl.arange(0, BN)
    total = tl.zeros([BN, BC], tl.float32)
    for first in range(0, c, BC):
        other = (first + tl.arange(0, BC))[None, :]
        # Without the division Triton sees that the first axis has whole rows to load. It sees that of the last anyway.
        offsets = other if FIRST_AXIS else (other // inner).to(tl.int64) * size * inner + other % inner
        mask = (n[:, None] < size) & (other < c)
        b_y = tl.load(y + i_param * size * c + n[:, None] * inner + offsets, mask=mask, other=0.0).to(tl.float32)
        total += b_y * b_y
    tl.store(A + i_param * size + n, tl.sum(total, 1), mask=n < size)


@triton.jit
def diagonal_kernel(
    A: tl.tensor,
    Q: tl.tensor,
    L: tl.tensor,
    unit: tl.tensor,
    size: tl.tensor,
    c: tl.tensor,
    betaL: tl.tensor,
    rest: tl.tensor,
    lr: tl.tensor,
    BLOCK: tl.constexpr,
):
    i_param = tl.program_id(0).to(tl.int64)
    top = tl.zeros([BLOCK], tl.float32)
    for first in range(0, size, BLOCK):
        n = first + tl.arange(0, BLOCK)
        top = tl.maximum(top, tl.load(A + i_param * size + n, mask=n < size, other=0.0))
    b_unit = tl.load(unit + i_param)
    h = step_size(L + i_param, tl.max(top, 0).to(tl.float64) * b_unit, c, betaL, rest, lr)
    by_A, by_one = (h * b_unit).to(tl.float32), (h * c).to(tl.float32)
    for first in range(0, size, BLOCK):
        n = first + tl.arange(0, BLOCK)
        gain = 1.0 - (by_A * tl.load(A + i_param * size + n, mask=n < size, other=0.0) - by_one)
        b_Q = tl.load(Q + i_param * size + n, mask=n < size, other=0.0).to(tl.float32)
        tl.store(Q + i_param * size + n, (b_Q * gain * gain).to(Q.dtype.element_ty), mask=n < size)


def update_diagonal(y: Tensor, unit: Tensor, Q: Tensor, L: Tensor, betaL: float, lr: float) -> None:
    """Fit Q [batch, size] and L [batch], in place, to y [batch, outer, size, inner], whose squares are in `unit`."""
    batch, outer, size, inner = y.shape
    c = outer * inner
    A = y.new_empty((batch, size), dtype=torch.float32)
    BC = 1 if c == 1 else 64
    BN = 4096 // BC
    axis_energy_kernel[(batch * ceil_div(size, BN),)](y, A, size, inner, c, outer == 1, BN, BC)
    diagonal_kernel[(batch,)](A, Q, L, unit, size, float(c), betaL, 1 - betaL, lr, BLOCK)
