"""The loops of the grouped GEMMs: one tile of an expert's rows times its weights.

There are one or two projections. Two either read the same rows and give two totals, as gate and up do, or, with
FAN_IN, read rows of their own and add up, as their gradients do.
A tile is an expert, rows of x, their mask, and a first column.
"""

import triton
import triton.language as tl

from .views import below, mixed_dot, pointers


@triton.jit
def load_rows(x: tl.tuple, way: tl.tensor, tile: tl.tuple, first: tl.tensor, D: tl.constexpr, BD: tl.constexpr):
    """Load x[way, rows, first : first + BD]."""
    _expert, rows, m_rows, _corner = tile
    p = pointers(x, way, rows, tl.arange(0, BD)) + tl.cast(first, tl.int64) * x[3]
    return tl.load(p, mask=m_rows[:, None] & below(first, BD, D)[None, :], other=0.0)


@triton.jit
def load_weights(
    W: tl.tuple,
    bulk: tl.tensor_descriptor,
    expert: tl.tensor,
    corner: tl.tensor,
    first: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
):
    """Load W[expert, corner : corner + BN, first : first + BD], transposed. Any `bulk` has W's dense axis last."""
    if bulk is None:
        p = pointers((W[0], W[1], W[3], W[2]), expert, tl.arange(0, BD), corner + tl.arange(0, BN))
        mask = below(first, BD, D)[:, None] & below(corner, BN, N)[None, :]
        b_W = tl.load(p + tl.cast(first, tl.int64) * W[3], mask=mask, other=0.0)
    elif W[3] == 1:
        b_W = tl.trans(bulk.load([expert, corner, first]).reshape(BN, BD))
    else:
        b_W = bulk.load([expert, first, corner]).reshape(BD, BN)
    return b_W


@triton.jit
def add_step(
    total: tl.tensor,
    low: tl.tensor,
    b_x: tl.tensor,
    p: tl.tuple,
    bulk: tl.tensor_descriptor,
    tile: tl.tuple,
    first: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    LOW: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Return total + b_x W^T if there are N > 0 columns, and low + b_x A^T with LOW, if there is an adapter."""
    expert, _rows, _m_rows, corner = tile
    if N > 0:
        b_W = load_weights(p.W, bulk, expert, corner, first, N, D, total.shape[1], b_x.shape[1])
        total = mixed_dot(b_x, b_W, total, PRECISION)
    if LOW and p.R > 0:
        low = mixed_dot(b_x, load_weights(p.A, None, expert, 0, first, p.R, D, p.BR, b_x.shape[1]), low, PRECISION)
    return total, low


@triton.jit
def products(
    x: tl.tuple,
    one: tl.tuple,
    two: tl.tuple,
    bulk: tl.tuple,
    tile: tl.tuple,
    total: tl.tensor,
    other: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    BD: tl.constexpr,
    LOW: tl.constexpr,
    FAN_IN: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Add each projection's x W^T to its total. Also returns each one's x A^T, if LOW."""
    low = tl.zeros([tile[1].shape[0], one.BR], tl.float32)
    other_low = tl.zeros([tile[1].shape[0], one.BR if two is None else two.BR], tl.float32)
    for first in range(0, D, BD):
        b_x = load_rows(x, 0, tile, first, D, BD)
        total, low = add_step(total, low, b_x, one, bulk[0], tile, first, N, D, LOW, PRECISION)
        if FAN_IN:
            b_x = load_rows(x, 1, tile, first, D, BD)
            total, other_low = add_step(total, other_low, b_x, two, bulk[1], tile, first, N, D, LOW, PRECISION)
        elif two is not None:
            other, other_low = add_step(other, other_low, b_x, two, bulk[1], tile, first, N, D, LOW, PRECISION)
    return total, other, low, other_low


@triton.jit
def products_in_turn(
    x: tl.tuple,
    one: tl.tuple,
    bulk: tl.tuple,
    tile: tl.tuple,
    total: tl.tensor,
    N: tl.constexpr,
    D: tl.constexpr,
    BD: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Do FAN_IN by bulk copies, with one product a step. Hopper would wait between two that add to one total."""
    STEPS: tl.constexpr = (D + BD - 1) // BD
    for step in range(2 * STEPS):
        way, first, chosen = step // STEPS, step % STEPS * BD, bulk[0]
        if way == 1:
            chosen = bulk[1]
        b_x = load_rows(x, way, tile, first, D, BD)
        total, _low = add_step(total, total, b_x, one, chosen, tile, first, N, D, False, PRECISION)
    return total
