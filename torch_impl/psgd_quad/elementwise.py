"""The passes over whole parameters. Every tensor is a dense batch [batch, ...] of N elements a parameter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import ceil_div, tile_for
from .draws import BLOCK, Key, normal

_PARTS = 64  # Programs per parameter in a sum. A fixed split, added up in a fixed order, is repeatable.


@triton.jit(do_not_specialize=["seed", "step"])
def blend_kernel(
    grad: tl.tensor,
    momentum: tl.tensor,
    damped: tl.tensor,
    old_share: tl.tensor,
    new_share: tl.tensor,
    damping: tl.tensor,
    eps: tl.tensor,
    seed: tl.tensor,
    step: tl.tensor,
    positions: tl.tensor,
    N: tl.tensor,
    BLOCK: tl.constexpr,
    WHITEN_GRAD: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    i_param, index = pid // tl.cdiv(N, BLOCK), pid % tl.cdiv(N, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    offsets, mask = i_param * N + index, index < N
    x = tl.load(grad + offsets, mask=mask, other=0.0).to(tl.float32)
    m = old_share * tl.load(momentum + offsets, mask=mask, other=0.0).to(tl.float32) + new_share * x
    tl.store(momentum + offsets, m.to(momentum.dtype.element_ty), mask=mask)
    if damped is not None:
        if not WHITEN_GRAD:
            x = m
        x += (damping + eps * tl.abs(x)) * normal(seed, step, tl.load(positions + i_param), 0, index)
        tl.store(damped + offsets, x.to(damped.dtype.element_ty), mask=mask)


def blend(
    grad: Tensor, momentum: Tensor, b: float, damped: Tensor | None, damping: float, whiten_grad: bool, key: Key
) -> None:
    """Advance the momentum in place. If `damped` is given, fill it with the sample to fit the factors to."""
    eps, N = torch.finfo(momentum.dtype).eps, grad.numel() // len(grad)
    blend_kernel[(len(grad) * ceil_div(N, BLOCK),)](
        grad, momentum, damped, b, 1 - b, damping, eps, *key, N, BLOCK, whiten_grad
    )


@triton.jit
def locate_tile(rows: tl.tensor, columns: tl.tensor, BR: tl.constexpr, BC: tl.constexpr):
    """This program's parameter, its rows [BR, 1] and columns [1, BC] of that matrix, and their mask, as int64."""
    pid, across, down = tl.program_id(0).to(tl.int64), tl.cdiv(columns, BC), tl.cdiv(rows, BR)
    r = (pid // across % down * BR + tl.arange(0, BR))[:, None]
    c = (pid % across * BC + tl.arange(0, BC))[None, :]
    return pid // across // down, r, c, (r < rows) & (c < columns)


@triton.jit
def scale_axis_kernel(
    x: tl.tensor,
    out: tl.tensor,
    q: tl.tensor,
    size: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    LAST_AXIS: tl.constexpr,
    BR: tl.constexpr,
    BC: tl.constexpr,
):
    i_param, r, c, mask = locate_tile(rows, columns, BR, BC)
    if LAST_AXIS:
        b_q = tl.load(q + i_param * size + c, mask=c < size, other=0.0).to(tl.float32)
    else:
        b_q = tl.load(q + i_param * size + r % size).to(tl.float32)
    offsets = (i_param * rows + r) * columns + c
    b_x = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
    tl.store(out + offsets, (b_x * b_q * b_q).to(out.dtype.element_ty), mask=mask)


def scale_axis(x: Tensor, q: Tensor) -> Tensor:
    """x [batch, outer, size, inner] times the square of a diagonal factor q [batch, size]."""
    batch, outer, size, inner = x.shape
    rows, columns = (outer, size) if inner == 1 else (outer * size, inner)
    out, BC = x.new_empty(x.shape), tile_for(columns, 256)
    BR = 4096 // BC
    grid = (batch * ceil_div(rows, BR) * ceil_div(columns, BC),)
    scale_axis_kernel[grid](x, out, q, size, rows, columns, inner == 1, BR, BC)
    return out


@triton.jit
def energy_kernel(
    x: tl.tensor, parts: tl.tensor, N: tl.tensor, count: tl.tensor, PARTS: tl.constexpr, BLOCK: tl.constexpr
):
    i_param, i_part = tl.program_id(0).to(tl.int64) // count, tl.program_id(0) % count
    total = tl.zeros([BLOCK], tl.float64)  # The square of a large fp32 value does not fit fp32.
    for block in range(i_part, tl.cdiv(N, BLOCK), count):
        index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        b_x = tl.load(x + i_param * N + index, mask=index < N, other=0.0).to(tl.float32).to(tl.float64)
        total += b_x * b_x
    tl.store(parts + i_param * PARTS + i_part, tl.sum(total, 0))


@triton.jit
def root_mean_square(parts: tl.tensor, i_param: tl.tensor, N: tl.tensor, count: tl.tensor, PARTS: tl.constexpr):
    i = tl.arange(0, PARTS)
    return tl.sqrt(tl.sum(tl.load(parts + i_param * PARTS + i, mask=i < count, other=0.0), 0) / N)


def _launch_with_energy(kernel: triton.JITFunction, x: Tensor, *args: object) -> None:
    N = x.numel() // len(x)
    parts, count = x.new_empty((len(x), _PARTS), dtype=torch.float64), min(_PARTS, ceil_div(N, 2 * BLOCK))
    for each, extra in ((energy_kernel, ()), (kernel, args)):
        each[(len(x) * count,)](x, parts, N, count, *extra, PARTS=_PARTS, BLOCK=2 * BLOCK)


@triton.jit
def shrink_kernel(
    x: tl.tensor,
    parts: tl.tensor,
    N: tl.tensor,
    count: tl.tensor,
    unit: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    i_param, i_part = tl.program_id(0).to(tl.int64) // count, tl.program_id(0) % count
    rms = root_mean_square(parts, i_param, N, count, PARTS)
    huge = rms > 1e6
    power = (rms.to(tl.int64, bitcast=True) >> 52 << 52).to(tl.float64, bitcast=True)  # Dividing by it is exact.
    tl.store(unit + i_param, tl.where(huge, power * power, 1.0), mask=i_part == 0)
    if huge:
        for block in range(i_part, tl.cdiv(N, BLOCK), count):
            index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            b_x = tl.load(x + i_param * N + index, mask=index < N, other=0.0).to(tl.float32).to(tl.float64)
            tl.store(x + i_param * N + index, (b_x / power).to(tl.float32).to(x.dtype.element_ty), mask=index < N)


def shrink(x: Tensor) -> Tensor:
    """Scale down, in place, any parameter whose squares could overflow. Returns their unit: fp64 [batch]."""
    unit = x.new_empty(len(x), dtype=torch.float64)
    _launch_with_energy(shrink_kernel, x, unit)
    return unit


@triton.jit
def clip_kernel(
    x: tl.tensor,
    parts: tl.tensor,
    N: tl.tensor,
    count: tl.tensor,
    max_rms: tl.tensor,
    max_abs: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    i_param, i_part = tl.program_id(0).to(tl.int64) // count, tl.program_id(0) % count
    rms = root_mean_square(parts, i_param, N, count, PARTS)
    factor = tl.where(rms > max_rms, max_rms / rms, 1.0).to(tl.float32)
    for block in range(i_part, tl.cdiv(N, BLOCK), count):
        index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        b_x = tl.load(x + i_param * N + index, mask=index < N, other=0.0).to(tl.float32) * factor
        b_x = tl.where(b_x > max_abs, max_abs, tl.where(b_x < -max_abs, -max_abs, b_x))  # A NaN stays a NaN.
        tl.store(x + i_param * N + index, b_x.to(x.dtype.element_ty), mask=index < N)


def clip(x: Tensor, max_rms: float, max_abs: float) -> None:
    """In place: scale each parameter down to an RMS of `max_rms` if it is above, then clamp."""
    _launch_with_energy(clip_kernel, x, float(max_rms), float(max_abs))
