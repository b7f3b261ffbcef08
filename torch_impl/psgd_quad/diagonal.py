"""The update of a diagonal factor."""

import torch
import triton
import triton.language as tl

from ..launch import ceil_div
from .lipschitz import step_size
from .planes import load_planes
from .products import axis_offsets, rest_offsets
from .program import RECORDS, Column, Program
from .table import own
from .tiles import Axis

_PRESCALE = tl.constexpr(
    2.0**-20
)  # It lets the squares of a Gram matrix fit fp32. What underflows is nothing beside c.


@triton.jit(do_not_specialize=["part_blocks"])
def axis_energy_kernel(
    y: tl.tensor,
    unit: tl.tensor,
    energies: tl.tensor,
    n: tl.tensor,
    rest: tl.tensor,
    inner: tl.tensor,
    part_blocks: tl.tensor,
    PLACE: tl.constexpr,
    PLANES: tl.constexpr,
    BN: tl.constexpr,
    BR: tl.constexpr,
):
    """energies[part, i] is the sum of y[r, i]^2 over the part's r, times `unit`."""
    part, i = tl.program_id(0) // tl.cdiv(n, BN), tl.program_id(0).to(tl.int64) % tl.cdiv(n, BN) * BN + tl.arange(0, BN)
    y, total = own(y) + axis_offsets(i, inner, PLACE)[:, None], tl.zeros([BN, BR], tl.float32)
    for block in range(part * part_blocks, (part + 1) * part_blocks):
        r = tl.cast(block, tl.int64) * BR + tl.arange(0, BR)[None, :]
        mask = (i[:, None] < n) & (r < rest)
        b_y = load_planes(y + rest_offsets(r, n, inner, PLACE), mask, tl.cast(n, tl.int64) * rest, PLANES) * _PRESCALE
        total += b_y * b_y
    sums = tl.sum(total, 1).to(tl.float64) * (tl.load(own(unit)) / (_PRESCALE * _PRESCALE))
    tl.store(own(energies) + part.to(tl.int64) * n + i, sums, mask=i < n)


def axis_energies(program: Program, y: Column, unit: Column, axis: Axis, most_parts: int = 16) -> tuple[Column, int]:
    """Return the sums of squares [parts, n] of y along an axis, and the number of parts."""
    if axis.rest == 1:
        BR = 1
    else:
        BR = 1024 if axis.place == "first" and axis.rest >= 512 else 32
    BN, blocks = max(4, 1024 // BR), ceil_div(axis.rest, BR)
    parts = min(most_parts, ceil_div(blocks, 4))
    energies = program.scratch("axis energies", parts * axis.n, torch.float64)
    sizes = axis.n, axis.rest, axis.inner, ceil_div(blocks, parts)
    programs = parts * ceil_div(axis.n, BN)
    program.launch(axis_energy_kernel, programs, y, unit, energies, *sizes, axis.place, program.planes, BN, BR)
    return energies, parts


@triton.jit(do_not_specialize=["parts", "n", "c"])
def diagonal_kernel(
    energies: tl.tensor,
    Q: tl.tensor,
    L: tl.tensor,
    settings: tl.tensor,
    parts: tl.tensor,
    n: tl.tensor,
    c: tl.tensor,
    BLOCK: tl.constexpr,
):
    energies, Q, top = own(energies), own(Q), tl.zeros([BLOCK], tl.float64)
    for first in range(0, n, BLOCK):
        i, A = first + tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float64)
        for part in range(parts):
            A += tl.load(energies + tl.cast(part, tl.int64) * n + i, mask=i < n, other=0.0)
        tl.store(energies + i, A, mask=i < n)
        top = tl.maximum(top, A)
    h = step_size(L, tl.max(top, 0) + c, settings)  # Its barrier also lets every thread see the sums.
    for first in range(0, n, BLOCK):
        i = first + tl.arange(0, BLOCK)
        gain = (1.0 - h * (tl.load(energies + i, mask=i < n, other=0.0) - c)).to(tl.float32)
        b_Q = tl.load(Q + i, mask=i < n, other=0.0).to(tl.float32)
        tl.store(Q + i, (b_Q * gain * gain).to(Q.dtype.element_ty), mask=i < n)


def update_diagonal(program: Program, energies: Column, parts: int, index: int, axis: Axis) -> None:
    """Fit the factor with this index, and its bound, to the sample's sums of squares [parts, n]."""
    Q, L = program.Q[index], program.L[index]
    program.launch(diagonal_kernel, 1, energies, Q, L, RECORDS, parts, axis.n, axis.rest, 4096, num_warps=16)
