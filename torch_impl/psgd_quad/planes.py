"""Operands of the products, as sums of bf16 planes.

Three planes hold an fp32 value whole, and two hold more of it than tf32 does. They lie one after another, each as
large as the tensor. Whoever writes an operand splits it, once, so that the products only load and multiply.
"""

import triton
import triton.language as tl

from ..launch import ceil_div
from .program import Column, Program
from .table import own

_SHRINK = tl.constexpr(2.0**-80)  # The square of any fp32 value, after this, fits fp32.


@triton.jit
def load_planes(pointers: tl.tensor, mask: tl.tensor, numel: tl.tensor, PLANES: tl.constexpr):
    x = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    for _ in tl.static_range(1, PLANES):
        pointers += numel
        x += tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    return x


@triton.jit
def store_planes(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor, numel: tl.tensor, PLANES: tl.constexpr):
    part = x.to(pointers.dtype.element_ty)
    tl.store(pointers, part, mask=mask)
    for _ in tl.static_range(1, PLANES):
        pointers += numel
        x -= part.to(tl.float32)
        part = x.to(pointers.dtype.element_ty)
        tl.store(pointers, part, mask=mask)


@triton.jit
def in_scratch(index: tl.tensor, numel: tl.tensor, TRAILING: tl.constexpr):
    """Return where a parameter's element lies in scratch, which has the last axes of TRAILING elements first."""
    return index % TRAILING * (numel // TRAILING) + index // TRAILING if TRAILING > 1 else index


@triton.jit
def row_energies(x: tl.tensor):
    """Return the sum of squares of each row of an fp32 tile, in fp64. Squares that overflow fp32 are taken again."""
    plain = tl.sum(x * x, 1)
    energies = plain.to(tl.float64)
    if tl.max(plain, 0) > 1e38:
        shrunk = x * _SHRINK
        energies = tl.where(plain > 1e38, tl.sum(shrunk * shrunk, 1).to(tl.float64) / _SHRINK / _SHRINK, energies)
    return energies


@triton.jit(do_not_specialize=["slabs"])
def split_kernel(
    x: tl.tensor,
    out: tl.tensor,
    numel: tl.tensor,
    slabs: tl.tensor,
    TRAILING: tl.constexpr,
    PLANES: tl.constexpr,
    BS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Add up x [slabs, numel], and write the sum as planes."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    x, total = own(x), tl.zeros([BS, BLOCK], tl.float32)
    for first in range(0, slabs, BS):
        slab = first + tl.arange(0, BS).to(tl.int64)[:, None]
        total += tl.load(x + slab * numel + index, mask=(slab < slabs) & (index < numel), other=0.0).to(tl.float32)
    store_planes(own(out) + in_scratch(index, numel, TRAILING), tl.sum(total, 0)[None, :], index < numel, numel, PLANES)


def split(program: Program, x: Column, out: Column, numel: int, slabs: int = 1, trailing: int = 1) -> None:
    """Write the sum of x [slabs, numel] to the operand `out`."""
    BS, BLOCK = (1, 2048) if slabs == 1 else (16, 128)
    program.launch(split_kernel, ceil_div(numel, BLOCK), x, out, numel, slabs, trailing, program.planes, BS, BLOCK)


def as_operand(program: Program, x: Column, numel: int, name: str, trailing: int = 1) -> Column:
    """Return x if a product can read it as it is, and otherwise its copy in the scratch of this name."""
    if x.dtype == program.working_dtype and program.planes == 1 and trailing == 1:
        return x
    out = program.operand(name, numel)
    split(program, x, out, numel, trailing=trailing)
    return out
