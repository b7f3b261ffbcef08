"""The matrix products: a square matrix applied along one axis of a tensor, and a product that is symmetric.

Both read a dense tensor in place as [outer, n, inner]. Its `rest` index runs over outer and inner together.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import ceil_div
from .planes import load_planes, row_energies, split, store_planes
from .program import Column, Program
from .table import own
from .tiles import Axis, apply_tiles, constants, gram_slabs, lower_tiles, symmetric_tiles


class Energies(NamedTuple):
    """Sums of squares that a pass noted of its result, in fp64."""

    by_tile: Column  # [tiles]
    tiles: int
    by_rest: Column | None = None  # [parts, rest]
    parts: int = 0


@triton.jit
def rest_offsets(r: tl.tensor, n: tl.tensor, inner: tl.tensor, PLACE: tl.constexpr):
    offsets = r.to(tl.int64)
    if PLACE == "last":
        offsets *= n
    if PLACE == "middle":
        offsets += (r // inner).to(tl.int64) * (n - 1) * inner
    return offsets


@triton.jit
def axis_offsets(i: tl.tensor, inner: tl.tensor, PLACE: tl.constexpr):
    offsets = i.to(tl.int64)
    if PLACE != "last":
        offsets *= inner
    return offsets


@triton.jit
def multiply_add(
    a: tl.tensor,
    b: tl.tensor,
    a_mask: tl.tensor,
    b_mask: tl.tensor,
    a_numel: tl.tensor,
    b_numel: tl.tensor,
    total: tl.tensor,
    PLANES: tl.constexpr,
):
    """Return total + a @ b for two tiles of pointers to planes."""
    a0, b0 = tl.load(a, mask=a_mask, other=0.0), tl.load(b, mask=b_mask, other=0.0)
    if PLANES == 1:
        total = tl.dot(a0, b0, total)
    else:
        a1, b1 = tl.load(a + a_numel, mask=a_mask, other=0.0), tl.load(b + b_numel, mask=b_mask, other=0.0)
        if PLANES == 2:
            total = tl.dot(a0, b0, tl.dot(a0, b1, tl.dot(a1, b0, total)))
        else:
            a2, b2 = tl.load(a + 2 * a_numel, mask=a_mask, other=0.0), tl.load(b + 2 * b_numel, mask=b_mask, other=0.0)
            # Tensor cores truncate their sums. So the small terms go first, and the long sum is made outside them.
            small = tl.dot(a1, b1, tl.dot(a0, b2, tl.dot(a2, b0)))
            total += tl.dot(a0, b0, tl.dot(a0, b1, tl.dot(a1, b0, small)))
    return total


@triton.jit(do_not_specialize=["n", "rest", "inner"])
def apply_kernel(
    x: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    diagonal: tl.tensor,
    shares: tl.tensor,
    tile_energies: tl.tensor,
    rest_energies: tl.tensor,
    n: tl.tensor,
    rest: tl.tensor,
    inner: tl.tensor,
    ADD_X: tl.constexpr,
    WHOLE: tl.constexpr,
    PLACE: tl.constexpr,
    N_MULTIPLE: tl.constexpr,
    INNER_MULTIPLE: tl.constexpr,
    PLANES: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """out[r, j] is the sum over k of x[r, k] matrix[k, j], and then what `apply` describes."""
    n = n // N_MULTIPLE * N_MULTIPLE  # From this the compiler knows how wide a load may be.
    rest, inner = rest // INNER_MULTIPLE * INNER_MULTIPLE, inner // INNER_MULTIPLE * INNER_MULTIPLE
    down, across, numel = tl.cdiv(rest, BM), tl.cdiv(n, BN), rest.to(tl.int64) * n
    i_row, i_column = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, 8)
    r, j, k = i_row.to(rest.dtype) * BM + tl.arange(0, BM), i_column * BN + tl.arange(0, BN), tl.arange(0, BK)
    x, rows = own(x), rest_offsets(r, n, inner, PLACE)[:, None]
    a = x + rows + axis_offsets(k, inner, PLACE)[None, :]
    b = own(matrix) + k.to(tl.int64)[:, None] * n + j[None, :]
    total = tl.zeros([BM, BN], tl.float32)
    for first in range(0, n, BK):
        a_mask, b_mask = (r[:, None] < rest) & (k[None, :] < n - first), (k[:, None] < n - first) & (j[None, :] < n)
        total = multiply_add(a, b, a_mask | WHOLE, b_mask | WHOLE, numel, n.to(tl.int64) * n, total, PLANES)
        a += axis_offsets(tl.full([], BK, tl.int32), inner, PLACE)
        b += BK * n

    offsets, mask = rows + axis_offsets(j, inner, PLACE)[None, :], (r[:, None] < rest) & (j[None, :] < n) | WHOLE
    if shares is not None:
        total *= tl.load(own(shares))
    if ADD_X:
        old = load_planes(x + offsets, mask, numel, PLANES)
        total = old + (tl.load(own(shares) + 1) * old + total)
    if diagonal is not None:
        q = tl.load(own(diagonal) + r, mask=r < rest, other=0.0).to(tl.float32)[:, None]
        total = total * q * q
    store_planes(own(out) + offsets, total, mask, numel, PLANES)
    if tile_energies is not None:
        energies = row_energies(total)
        tl.store(own(tile_energies) + tl.program_id(0), tl.sum(energies, 0))
        if rest_energies is not None:
            tl.store(own(rest_energies) + i_column.to(tl.int64) * rest + r, energies, mask=r < rest)


@triton.jit(do_not_specialize=["n", "rest", "inner", "slab_blocks"])
def symmetric_kernel(
    x: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    shares: tl.tensor,
    n: tl.tensor,
    rest: tl.tensor,
    inner: tl.tensor,
    slab_blocks: tl.tensor,
    OUT_PLANES: tl.constexpr,
    WHOLE: tl.constexpr,
    PLACE: tl.constexpr,
    N_MULTIPLE: tl.constexpr,
    INNER_MULTIPLE: tl.constexpr,
    PLANES: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """out[slab, i, j] is the sum of x[r, i] y[r, j] over the slab's r. A program makes a lower tile, and mirrors it."""
    n = n // N_MULTIPLE * N_MULTIPLE
    rest, inner = rest // INNER_MULTIPLE * INNER_MULTIPLE, inner // INNER_MULTIPLE * INNER_MULTIPLE
    across, numel, square = tl.cdiv(n, BN), rest.to(tl.int64) * n, n.to(tl.int64) * n
    tiles = across * (across + 1) // 2
    slab, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    pair, along = tile // (across + 1), tile % (across + 1)  # A short row of the triangle is paired with a long one.
    i_row, i_column = tl.where(along <= pair, pair, across - 1 - pair), tl.where(along <= pair, along, along - pair - 1)
    i, j = (i_row * BN + tl.arange(0, BN))[:, None], (i_column * BN + tl.arange(0, BN))[None, :]
    x, y, total = own(x), own(y), tl.zeros([BN, BN], tl.float32)
    start = slab.to(rest.dtype) * slab_blocks * BK
    r = start + tl.arange(0, BK)
    a, b = x + axis_offsets(i, inner, PLACE), y + axis_offsets(j, inner, PLACE)
    if PLACE != "middle":
        a, b = a + rest_offsets(r, n, inner, PLACE)[None, :], b + rest_offsets(r, n, inner, PLACE)[:, None]
    for first in range(0, tl.minimum(slab_blocks * BK, rest - start), BK):
        a_now, b_now = a, b
        if PLACE == "middle":  # Only there do the steps along the rest index differ in length.
            along_rest = rest_offsets(r + first, n, inner, PLACE)
            a_now, b_now = a + along_rest[None, :], b + along_rest[:, None]
        else:
            stride = rest_offsets(tl.full([], BK, tl.int32), n, inner, PLACE)
            a, b = a + stride, b + stride
        a_mask, b_mask = (i < n) & (r[None, :] < rest - first), (r[:, None] < rest - first) & (j < n)
        total = multiply_add(a_now, b_now, a_mask | WHOLE, b_mask | WHOLE, numel, numel, total, PLANES)

    here, mirror, mask = i.to(tl.int64) * n + j, j.to(tl.int64) * n + i, (i < n) & (j < n) | WHOLE
    if shares is not None:
        old = load_planes(y + here, mask, square, PLANES)
        total = old + (tl.load(own(shares) + 1) * old + tl.load(own(shares)) * total)
    out = own(out) + slab * square
    if i_row == i_column:
        total = 0.5 * (total + tl.trans(total))
    else:
        store_planes(out + mirror, total, mask, square, OUT_PLANES)
    store_planes(out + here, total, mask, square, OUT_PLANES)


def apply(
    program: Program,
    x: Column,
    matrix: Column,
    out: Column,
    axis: Axis,
    *,
    diagonal: Column | None = None,
    shares: Column | None = None,
    energies: str = "energies",
    by_rest: bool = False,
) -> Energies:
    """Apply `matrix` [n, n] along an axis of x, and note the energies of the result in the scratch of that name.

    With `diagonal` [rest], the result is multiplied by its square. With `shares`, it is multiplied by the first.
    """
    tiles = apply_tiles(axis, program.planes)
    parts = ceil_div(axis.n, tiles.columns)
    count = parts * ceil_div(axis.rest, tiles.rows)
    noted = Energies(program.scratch(energies, count, torch.float64), count)
    if by_rest:
        rows = program.scratch(f"{energies} by rest", parts * axis.rest, torch.float64)
        noted = noted._replace(by_rest=rows, parts=parts)
    operands = x, matrix, out, diagonal, shares, noted.by_tile, noted.by_rest
    sizes = axis.n, axis.rest, axis.inner
    program.launch(apply_kernel, count, *operands, *sizes, False, BM=tiles.rows, **constants(program, axis, tiles))
    return noted


def _launch_symmetric(
    program: Program, x: Column, y: Column, out: Column, shares: Column | None, axis: Axis, slabs: int = 1
) -> None:
    tiles = symmetric_tiles(axis, program.planes)
    slab_blocks = ceil_div(ceil_div(axis.rest, tiles.depth), slabs)
    out_planes = 1 if out.dtype == torch.float32 else program.planes
    sizes = axis.n, axis.rest, axis.inner, slab_blocks
    programs = slabs * lower_tiles(axis, program.planes)
    program.launch(symmetric_kernel, programs, x, y, out, shares, *sizes, out_planes, **constants(program, axis, tiles))


def gram(program: Program, x: Column, out: Column, axis: Axis) -> None:
    """Write the Gram matrix [n, n] of x along an axis."""
    slabs = gram_slabs(axis, program.planes)
    if slabs < 2:
        _launch_symmetric(program, x, x, out, None, axis)
        return
    partial = program.scratch("slabs", slabs * axis.n**2, torch.float32)
    _launch_symmetric(program, x, x, partial, None, axis, slabs)
    split(program, partial, out, axis.n**2, slabs)


def sandwich(program: Program, Q: Column, A: Column, shares: Column, half: Column, out: Column, n: int) -> None:
    """Write F Q F for symmetric Q and A, where F = I + shares[0] A + shares[1] I. `half` is left with Q F.

    F is never formed: in bf16, its diagonal would lose most of the step.
    """
    axis = Axis(n, n, 1)
    tiles = apply_tiles(axis, program.planes)
    count, operands = ceil_div(n, tiles.rows) * ceil_div(n, tiles.columns), (Q, A, half, None, shares, None, None)
    program.launch(apply_kernel, count, *operands, n, n, 1, True, BM=tiles.rows, **constants(program, axis, tiles))
    _launch_symmetric(program, A, half, out, shares, axis)
