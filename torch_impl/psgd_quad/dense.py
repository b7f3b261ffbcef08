"""The update of a dense factor: its Gram matrix A, a bound on A's norm, and the step."""

import torch
import triton
import triton.language as tl

from ..launch import tile_for
from .diagonal import axis_energies
from .draws import PROBE_ROWS, normal, own_key
from .lipschitz import step_size
from .planes import load_planes, store_planes
from .products import apply, gram, sandwich
from .program import RECORDS, Column, Program
from .table import own
from .tiles import Axis

_TINY = tl.constexpr(2.0**-126)  # the smallest normal number of fp32 and of bf16
_ROWS = tl.constexpr(PROBE_ROWS)


@triton.jit(do_not_specialize=["stream", "n"])
def probe_kernel(
    A: tl.tensor,
    norms: tl.tensor,
    V: tl.tensor,
    shares: tl.tensor,
    settings: tl.tensor,
    stream: tl.tensor,
    n: tl.tensor,
    PLANES: tl.constexpr,
    BR: tl.constexpr,
    ALL_N: tl.constexpr,
):
    """Start the power iteration from random rows, each turned towards A's longest row and added to it.

    The first share becomes the inverse of A's largest diagonal entry, by which every use of A is scaled.
    """
    A, d, square = own(A), tl.arange(0, ALL_N), n.to(tl.int64) * n
    diagonal = load_planes(A + d.to(tl.int64) * (n + 1), d < n, square, PLANES)
    inverse = 1.0 / (tl.max(diagonal, 0) + tl.sum(0.0 * diagonal, 0) + _TINY)  # The sum passes on a NaN.
    tl.store(own(shares), inverse)
    longest = tl.argmax(tl.load(own(norms) + d, mask=d < n, other=0.0), 0) % n  # Among NaNs, padding can win.
    a = (load_planes(A + longest.to(tl.int64) * n + d, d < n, square, PLANES) * inverse)[None, :]
    index = (tl.program_id(0) * BR + tl.arange(0, BR))[:, None] * n + d[None, :]
    v = normal(own_key(settings), stream, index, PLANES == 1)
    along = tl.sum(v * a, 1)[:, None]
    v = a + tl.where(along > 0, v, tl.where(along < 0, -v, 0.0))
    store_planes(own(V) + index, v, d[None, :] < n, _ROWS * n, PLANES)


@triton.jit
def probe_norms(energies: tl.tensor, parts: tl.tensor):
    total = tl.zeros([32, _ROWS], tl.float64)
    for first in range(0, parts, 32):
        part = first + tl.arange(0, 32)[:, None]
        total += tl.load(own(energies) + part * _ROWS + tl.arange(0, _ROWS)[None, :], mask=part < parts, other=0.0)
    return tl.sqrt(tl.sum(total, 0))


@triton.jit(do_not_specialize=["parts", "c"])
def bound_kernel(
    before: tl.tensor,
    after: tl.tensor,
    unit: tl.tensor,
    L: tl.tensor,
    shares: tl.tensor,
    settings: tl.tensor,
    parts: tl.tensor,
    c: tl.tensor,
):
    """Finish the norm bound, advance L, and note what multiplies A and the identity in -h (A - c I).

    `before` and `after` are the probes' energies around their last product. Their ratio stands in for normalising them.
    """
    shares, b_unit = own(shares), tl.load(own(unit))
    growth = tl.max(probe_norms(after, parts) / (probe_norms(before, parts) + _TINY), 0)
    h = step_size(L, growth * b_unit / tl.load(shares).to(tl.float64) + c, settings)
    tl.store(shares, (-h * b_unit).to(tl.float32))
    tl.store(shares + 1, (h * c).to(tl.float32))


def update_dense(program: Program, y: Column, unit: Column, Q: Column, index: int, axis: Axis, spare: str) -> None:
    """Fit the factor with this index, and its bound, to the sample y, whose squares are in `unit`.

    Q is that factor as an operand, and `spare` names scratch that holds nothing of use.
    """
    n = axis.n
    A, shares = program.operand("square", n * n), program.scratch("shares", 2, torch.float32)
    gram(program, y, A, axis)
    norms, _ = axis_energies(program, A, unit, Axis(1, n, n), most_parts=1)

    V, other = program.operand(spare, PROBE_ROWS * n), program.operand("probes", PROBE_ROWS * n)
    ALL_N = tile_for(n)
    BR, warps = min(PROBE_ROWS, max(1, 1024 // ALL_N)), min(32, max(4, ALL_N // 256))
    arguments = A, norms, V, shares, RECORDS, 1 + index, n, program.planes, BR, ALL_N
    program.launch(probe_kernel, PROBE_ROWS // BR, *arguments, num_warps=warps)
    for _ in range(2):
        probes = Axis(PROBE_ROWS, n, 1)
        before = apply(program, V, A, other, probes, shares=shares, energies="before", by_rest=True)
        after = apply(program, other, A, V, probes, shares=shares, energies="after", by_rest=True)
    L = program.L[index]
    program.launch(bound_kernel, 1, before.by_rest, after.by_rest, unit, L, shares, RECORDS, after.parts, axis.rest)
    sandwich(program, Q, A, shares, program.operand(spare, n * n), program.Q[index], n)
