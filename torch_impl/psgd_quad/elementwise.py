"""The passes over whole parameters that are no products."""

import math

import torch
import triton
import triton.language as tl

from ..launch import ceil_div, tile_for
from .draws import normal, own_key
from .planes import in_scratch, load_planes, row_energies, store_planes
from .products import Energies
from .program import RECORDS, Column, Program
from .table import DAMPING, KEPT_SHARE, LR, MAX_ABS, MAX_RMS, OLD_SHARE, SIGN, own, setting
from .tiles import Axis

_BLEND_BLOCK = 2048
_BLOCK = 4096


@triton.jit
def blend_kernel(
    grad: tl.tensor,
    momentum: tl.tensor,
    sample: tl.tensor,
    settings: tl.tensor,
    numel: tl.tensor,
    EPS: tl.constexpr,
    WHITEN_GRAD: tl.constexpr,
    TRAILING: tl.constexpr,
    PLANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    momentum, mask, b = own(momentum) + index, index < numel, setting(settings, OLD_SHARE)
    x = tl.load(own(grad) + index, mask=mask, other=0.0).to(tl.float32) * setting(settings, SIGN).to(tl.float32)
    m = b.to(tl.float32) * tl.load(momentum, mask=mask, other=0.0).to(tl.float32) + (1 - b).to(tl.float32) * x
    tl.store(momentum, m.to(momentum.dtype.element_ty), mask=mask)
    if sample is not None:
        if not WHITEN_GRAD:
            x = m
        noise = normal(own_key(settings), 0, index, sample.dtype.element_ty == tl.bfloat16 and PLANES == 1)
        x += (setting(settings, DAMPING).to(tl.float32) + EPS * tl.abs(x)) * noise
        store_planes(own(sample) + in_scratch(index, numel, TRAILING), x, mask, numel, PLANES)


def blend(program: Program, sample: Column | None) -> None:
    """Advance the momentum. If `sample` is given, fill it with the damped sample to fit the factors to."""
    form = program.form
    numel, eps = math.prod(form.sizes), torch.finfo(form.factor_dtype).eps
    constants = (eps, form.whiten_grad, program.trailing, program.planes) if sample else (0.0, True, 1, 1)
    columns = program.grad, program.momentum, sample, RECORDS
    program.launch(blend_kernel, ceil_div(numel, _BLEND_BLOCK), *columns, numel, *constants, _BLEND_BLOCK)


@triton.jit
def scale_axis_kernel(
    x: tl.tensor,
    q: tl.tensor,
    out: tl.tensor,
    energies: tl.tensor,
    n: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    LAST_AXIS: tl.constexpr,
    PLANES: tl.constexpr,
    BR: tl.constexpr,
    BC: tl.constexpr,
):
    pid, across, numel = tl.program_id(0).to(tl.int64), tl.cdiv(columns, BC), tl.cast(rows, tl.int64) * columns
    r, c = (pid // across * BR + tl.arange(0, BR))[:, None], (pid % across * BC + tl.arange(0, BC))[None, :]
    if LAST_AXIS:
        b_q = tl.load(own(q) + c, mask=c < n, other=0.0).to(tl.float32)
    else:
        b_q = tl.load(own(q) + r % n, mask=r < rows, other=0.0).to(tl.float32)
    offsets, mask = r * columns + c, (r < rows) & (c < columns)
    y = load_planes(own(x) + offsets, mask, numel, PLANES) * b_q * b_q
    store_planes(own(out) + offsets, y, mask, numel, PLANES)
    tl.store(own(energies) + pid, tl.sum(row_energies(y), 0))


def scale_axis(program: Program, x: Column, q: Column, out: Column, axis: Axis) -> Energies:
    """Write x times the square of a diagonal factor q along an axis."""
    rows, columns = (axis.outer, axis.n) if axis.inner == 1 else (axis.outer * axis.n, axis.inner)
    BC = tile_for(columns, 256)
    BR = _BLOCK // BC
    tiles = ceil_div(rows, BR) * ceil_div(columns, BC)
    energies = program.scratch("energies", tiles, torch.float64)
    sizes = axis.n, rows, columns
    program.launch(scale_axis_kernel, tiles, x, q, out, energies, *sizes, axis.inner == 1, program.planes, BR, BC)
    return Energies(energies, tiles)


@triton.jit
def root_mean_square(energies: tl.tensor, tiles: tl.tensor, numel: tl.tensor):
    total = tl.zeros([512], tl.float64)
    for first in range(0, tiles, 512):
        tile = first + tl.arange(0, 512)
        total += tl.load(own(energies) + tile, mask=tile < tiles, other=0.0)
    return tl.sqrt(tl.sum(total, 0) / numel)


@triton.jit(do_not_specialize=["tiles", "numel", "stored"])
def shrink_kernel(
    x: tl.tensor,
    energies: tl.tensor,
    unit: tl.tensor,
    tiles: tl.tensor,
    numel: tl.tensor,
    stored: tl.tensor,
    BLOCK: tl.constexpr,
):
    x, rms = own(x), root_mean_square(energies, tiles, numel)
    huge = rms > 1e6
    power = (rms.to(tl.int64, bitcast=True) >> 52 << 52).to(tl.float64, bitcast=True)  # Dividing by it is exact.
    tl.store(own(unit), tl.where(huge, power * power, 1.0))
    if huge:
        for block in range(tl.program_id(0), tl.cdiv(stored, BLOCK), tl.num_programs(0)):
            index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            b_x = tl.load(x + index, mask=index < stored, other=0.0).to(tl.float32).to(tl.float64)
            tl.store(x + index, (b_x * (1 / power)).to(tl.float32).to(x.dtype.element_ty), mask=index < stored)


def shrink(program: Program, x: Column, energies: Energies) -> Column:
    """Scale x down in place if its squares could overflow, and return the unit that its squares then have."""
    numel, unit = math.prod(program.form.sizes), program.scratch("unit", 1, torch.float64)
    sizes = energies.tiles, numel, program.planes * numel
    program.launch(shrink_kernel, min(32, ceil_div(numel, _BLOCK)), x, energies.by_tile, unit, *sizes, 1024)
    return unit


@triton.jit(do_not_specialize=["tiles"])
def descend_kernel(
    param: tl.tensor,
    update: tl.tensor,
    energies: tl.tensor,
    settings: tl.tensor,
    tiles: tl.tensor,
    numel: tl.tensor,
    TRAILING: tl.constexpr,
    PLANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    param, update, rms = own(param), own(update), root_mean_square(energies, tiles, numel)
    max_rms, max_abs = setting(settings, MAX_RMS), setting(settings, MAX_ABS).to(tl.float32)
    factor = tl.where(rms > max_rms, max_rms / rms, 1.0).to(tl.float32)
    kept_share, lr = setting(settings, KEPT_SHARE).to(tl.float32), setting(settings, LR).to(tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(numel, BLOCK), tl.num_programs(0)):
        index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        U = load_planes(update + in_scratch(index, numel, TRAILING), index < numel, numel, PLANES) * factor
        U = tl.where(U > max_abs, max_abs, tl.where(U < -max_abs, -max_abs, U))  # A NaN stays a NaN.
        p = tl.load(param + index, mask=index < numel, other=0.0).to(tl.float32)
        tl.store(param + index, (kept_share * p - lr * U).to(param.dtype.element_ty), mask=index < numel)


def descend(program: Program, update: Column, energies: Energies) -> None:
    """Scale the update down to the largest RMS if it is above, clamp it, and step the parameter."""
    numel = math.prod(program.form.sizes)
    columns = program.param, update, energies.by_tile, RECORDS
    programs = min(1024, ceil_div(numel, 2 * _BLOCK))
    constants = program.trailing, program.planes, _BLOCK
    program.launch(descend_kernel, programs, *columns, energies.tiles, numel, *constants, num_warps=8)
