"""Stacks of matrices as kernel arguments, and their tiles. A view is a pointer and three strides."""

from typing import Any

import triton
import triton.language as tl

from ..buffers import Array
from ..tile_math import dot


def fixed_view(x: Array) -> tuple[Any, ...]:
    """Return a weight's view, with its matrices' strides compiled in: Triton would not see that 8 is aligned."""
    return (x, x.stride(0), tl.constexpr(x.stride(1)), tl.constexpr(x.stride(2)))


@triton.jit
def pointers(view: tl.tuple, i: tl.tensor, rows: tl.tensor, columns: tl.tensor):
    """Return the pointers to view[i, rows, columns]."""
    corner = view[0] + tl.cast(i, tl.int64) * view[1]
    return corner + rows.to(tl.int64)[:, None] * view[2] + columns.to(tl.int64)[None, :] * view[3]


@triton.jit
def below(first: tl.tensor, SIZE: tl.constexpr, END: tl.constexpr):
    """Mark which of the SIZE indices from `first`, a multiple of SIZE, are below END. Whole tiles need no mask."""
    return tl.full([SIZE], True, tl.int1) if END // SIZE * SIZE == END else first + tl.arange(0, SIZE) < END


@triton.jit
def load_tile(
    view: tl.tuple, i: tl.tensor, rows: tl.tensor, m_rows: tl.tensor, columns: tl.tensor, m_columns: tl.tensor
):
    return tl.load(pointers(view, i, rows, columns), mask=m_rows[:, None] & m_columns[None, :], other=0.0)


@triton.jit
def store_tile(
    view: tl.tuple,
    i: tl.tensor,
    rows: tl.tensor,
    m_rows: tl.tensor,
    columns: tl.tensor,
    m_columns: tl.tensor,
    x: tl.tensor,
):
    p = pointers(view, i, rows, columns)
    tl.store(p, x.to(p.dtype.element_ty), mask=m_rows[:, None] & m_columns[None, :])


@triton.jit
def mixed_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr):
    """Return total + a @ b. fp16 beside fp32 takes tf32, which has the digits of one and the range of the other."""
    if a.dtype != b.dtype:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return dot(a, b, total, PRECISION)
