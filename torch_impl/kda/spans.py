"""Decays between the tokens of a chunk, as matmuls that are safe for any gate.

The score of tokens i > j needs exp(G_i - G_j) in every channel. Splitting that into exp(G_i) exp(-G_j) overflows under
strong decay. So the chunk is halved until it is safe:

- Where i lies in the upper half of a block and j in the lower, the decay splits at the block's middle into two factors
  that are both at most 1. One matmul serves those pairs, for all blocks of one size.
- Once no half of a block decays by more than a safe amount, factors above 1 do no harm, and one last matmul serves
  all the pairs that are left. Blocks of one token always qualify.

A mild gate thus takes one step, a gate bounded at -5 at most three, and the steepest log2(C) + 1. Each exponent
is summed directly from the gates in its span, by a product with a 0/1 matrix, never as a difference of running sums.
"""

import triton
import triton.language as tl

from .gate import FLOOR
from .tiles import load_block, store_block

_LOG2_E = tl.constexpr(1.4426950408889634)
# A slice of a chunk has this many gates, which share their count of halvings. A kernel's own slices must divide it.
SLICE_SIZE = tl.constexpr(4096)
_LOW_UNIT = tl.constexpr(2048.0)  # keeps the low part of a gate out of fp16's subnormals
_ROUNDER = tl.constexpr(192.0)  # The fp32 numbers around it lie 2^-16 apart.
_REACH = tl.constexpr(60.0)  # No half of a block may decay by more than 2 to this power.


@triton.jit
def row_numbers(C: tl.constexpr, WIDTH: tl.constexpr):
    """tl.arange(0, C)[:, None], from a chain of products that ends in [C, WIDTH].

    Triton then builds what derives from it in the register layout of such chains, where it would otherwise send every
    mask through shared memory, two bytes at a time.
    """
    rows = tl.broadcast_to(tl.arange(0, C)[:, None], [C, 16]).to(tl.float16)
    rows = tl.dot(rows, tl.full([16, 16], 1 / 16, tl.float16)).to(tl.float16)
    return tl.max(tl.dot(rows, tl.full([16, WIDTH], 1 / 16, tl.float16)), 1).to(tl.int32)[:, None]


@triton.jit
def columns(first: tl.tensor, count: tl.tensor, C: tl.constexpr):
    """fp32 [C, C]: 1 in `count` columns from `first` on, and 0 elsewhere. Either may differ by row.

    This is two instructions an entry. Comparisons take five, once LLVM has packed their results into bits.
    """
    radius = (count + 1) * 0.5
    return tl.clamp(radius - tl.abs(tl.arange(0, C).to(tl.float32)[None, :] - (first + radius - 1.0)), 0.0, 1.0)


@triton.jit
def up_to(last: tl.tensor, C: tl.constexpr):
    return tl.clamp((last + 1).to(tl.float32) - tl.arange(0, C).to(tl.float32)[None, :], 0.0, 1.0)


@triton.jit
def from_on(first: tl.tensor, C: tl.constexpr):
    return tl.clamp(tl.arange(0, C).to(tl.float32)[None, :] - (first - 1).to(tl.float32), 0.0, 1.0)


@triton.jit
def other_half(i: tl.tensor, half: tl.tensor, C: tl.constexpr):
    """The tokens in the other half of i's block of 2 * half."""
    return columns((i & -half) ^ half, half, C)


@triton.jit
def split_gate(g: tl.tensor, PRECISION: tl.constexpr):
    """g [C, channels], to base 2, as two fp16 tiles that together keep 22 bits.

    For `around_middle` in fp32, the high part is a multiple of 2^-16. Its sums within the reach are then exact.
    """
    scaled = tl.maximum(g, FLOOR, tl.PropagateNan.ALL) * _LOG2_E
    high = (scaled if PRECISION == "tf32" else (scaled + _ROUNDER) - _ROUNDER).to(tl.float16)
    return high, ((scaled - high.to(tl.float32)) * _LOW_UNIT).to(tl.float16)


@triton.jit
def store_gates(
    p: tl.tuple,
    i_block: tl.tensor,
    d: tl.tensor,
    gates: tl.tuple,
    K: tl.constexpr,
    C: tl.constexpr,
    DTYPE: tl.constexpr,
):
    store_block(p[0], i_block, tl.arange(0, C), C, d, K, gates[0])
    if DTYPE != tl.bfloat16:
        store_block(p[1], i_block, tl.arange(0, C), C, d, K, gates[1])


@triton.jit
def load_gates(p: tl.tuple, i_block: tl.tensor, d: tl.tensor, K: tl.constexpr, C: tl.constexpr):
    return load_block(p[0], i_block, tl.arange(0, C), C, d, K), load_block(p[1], i_block, tl.arange(0, C), C, d, K)


@triton.jit
def summed(span: tl.tensor, gates: tl.tuple, DTYPE: tl.constexpr):
    """log2 of the decay over the gates that each row of span [C, C] selects."""
    ones = span.to(tl.float16)
    exponent = tl.dot(ones, gates[0])
    if DTYPE != tl.bfloat16:  # The high part alone errs by 2^-11 of the exponent, which bf16 cannot see.
        exponent += tl.dot(ones, gates[1]) * (1 / _LOW_UNIT)
    return exponent


@triton.jit
def since_start(i: tl.tensor, gates: tl.tuple, C: tl.constexpr, DTYPE: tl.constexpr):
    """exp(G_i)."""
    return tl.exp2(summed(up_to(i, C), gates, DTYPE))


@triton.jit
def until_end(i: tl.tensor, gates: tl.tuple, C: tl.constexpr, DTYPE: tl.constexpr):
    """exp(G_C - G_i)."""
    return tl.exp2(summed(from_on(i + 1, C), gates, DTYPE))


@triton.jit
def side(i: tl.tensor, half: tl.tensor):
    """1 in the upper half of a block, and -1 in the lower."""
    return tl.where((i & half) != 0, 1.0, -1.0)


@triton.jit
def span_to_middle(i: tl.tensor, size: tl.tensor, C: tl.constexpr):
    """The gates between token i and the middle of its block, which is the last token of the lower half."""
    middle = (i & -size) + ((size - 1) >> 1)
    return columns(tl.minimum(i, middle) + 1, tl.abs(i - middle), C)


@triton.jit
def to_middle(i: tl.tensor, size: tl.tensor, gates: tl.tuple, C: tl.constexpr, DTYPE: tl.constexpr):
    """The decay between token i and the middle of its block."""
    return tl.exp2(summed(span_to_middle(i, size, C), gates, DTYPE))


@triton.jit
def around_middle(
    i: tl.tensor, size: tl.tensor, gates: tl.tuple, C: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr
):
    """exp(G_i - G_middle), and its inverse.

    The factors of two neighbours all but cancel, so products as fine as fp32 would show the rounding of a large
    exponent. For those, the gate's two parts are never added.
    """
    span, sign = span_to_middle(i, size, C), side(i, size >> 1)
    if PRECISION == "tf32":
        exponent = summed(span, gates, DTYPE) * sign
        decay, growth = tl.exp2(exponent), tl.exp2(-exponent)
    else:
        ones = span.to(tl.float16)
        decay = tl.exp2(tl.dot(ones, gates[0]) * sign) * tl.exp2(tl.dot(ones, gates[1]) * (sign / _LOW_UNIT))
        growth = 1.0 / decay
    return decay, growth


@triton.jit
def halvings_needed(i: tl.tensor, gates: tl.tuple, C: tl.constexpr, LEVELS: tl.constexpr):
    """How often to halve the chunk, so that every half of a block is within the reach in all channels."""
    depth = tl.zeros_like(i)  # Row i sums node i of a binary heap: rows 2 and 3 the halves, 4 to 7 the quarters, ...
    for level in tl.static_range(1, LEVELS):
        depth += (i >= (1 << level)).to(tl.int32)
    length = C >> depth
    steepest = tl.max(tl.abs(tl.dot(columns(i * length - C, length, C).to(tl.float16), gates[0])), 1, keep_dims=True)
    # Single tokens have no row, so a steep pair leads straight to blocks of one.
    return tl.max(tl.max(tl.where(steepest > _REACH, tl.where(length == 2, LEVELS, depth), 0), 1), 0)


@triton.jit
def load_halvings(p: tl.tensor, i_block: tl.tensor, channel: tl.tensor, K: tl.constexpr, C: tl.constexpr):
    return tl.load(p + i_block * tl.cdiv(K, SLICE_SIZE // C) + channel // (SLICE_SIZE // C))
