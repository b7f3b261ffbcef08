"""What the tensor cores of Hopper and Ada lose as they sum products of fp8.

One instruction adds 32 products to an accumulator. It aligns them all to the largest exponent among them, and cuts each
off 13 bits below that. It cuts the sum to 13 bits too. A kernel **promotes** if it moves the accumulator into an fp32
sum after every four instructions, and starts anew. With **fast accumulation** it never does.

That error depends so much on the terms' signs that no bound would be tight. So this does what the hardware does.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..noise import rounding_bound

_TERMS_AT_ONCE, _KEPT_BITS, _OPERAND_BITS = 32, 13, 3
_PROMOTED_AFTER = 128  # terms
Axes = tuple[Sequence[int], Sequence[int]]  # of the left operand, and of the right


def _leading_bit(x: Array) -> Array:
    return rounding_bound(x, 1.0, 0.0)


def _cut(x: Array, leading_bit: Array) -> Array:
    last_bit = jnp.maximum(leading_bit, 2.0**-900) * 2.0**-_KEPT_BITS
    return jnp.trunc(x / last_bit) * last_bit


def _in_instructions(x: Array, summed: Sequence[int], batch: Sequence[int], shift: Array) -> Array:
    """Lay an operand out as [instruction, batch, row, term]."""
    rows = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
    shape = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, rows, summed)]
    x = jnp.roll(x.transpose(*batch, *rows, *summed).reshape(shape), shift, -1)
    x = jnp.pad(x, [(0, 0), (0, 0), (0, -shape[2] % _TERMS_AT_ONCE)])
    return jnp.moveaxis(x.reshape(*shape[:2], x.shape[2] // _TERMS_AT_ONCE, _TERMS_AT_ONCE), 2, 0)


@functools.partial(jax.jit, static_argnames=("dimension_numbers", "promotes"))
def lost_in_summing(a: Array, b: Array, seed: Array, dimension_numbers: tuple[Axes, Axes], promotes: bool) -> Array:
    """Return the error of a `dot_general`, as [batch, row, column]. The seed decides at which term the sum starts.

    A reference may have applied the scales already, so the hardware's own operands are not known. Others with as few
    bits stand in for them, at a scale that the seed decides too. The more bits a product has, the more it loses.
    """
    shift, scale = (seed >> 16).astype(jnp.int32) % _PROMOTED_AFTER, 1 + (seed >> 8 & 255) / jnp.float64(256)
    a, b = (lax.reduce_precision(x * scale, 11, _OPERAND_BITS) for x in (a, b))
    a, b = (
        _in_instructions(x, summed, batch, shift) for x, summed, batch in zip((a, b), *dimension_numbers, strict=True)
    )

    def instruction(state: tuple[Array, Array], given: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], None]:
        (accumulator, lost), (left, right, starts_anew) = state, given
        accumulator, left, right = jnp.where(starts_anew, 0, accumulator), left[:, :, None], right[:, None]
        largest = jnp.maximum((_leading_bit(left) * _leading_bit(right)).max(-1), _leading_bit(accumulator))
        total = _cut(accumulator, largest) + _cut(left * right, largest[..., None]).sum(-1)
        total = _cut(total, _leading_bit(total))
        return (total, lost + (total - accumulator - (left * right).sum(-1))), None

    zeros = jnp.zeros((a.shape[1], a.shape[2], b.shape[2]), a.dtype)
    starts_anew = promotes & (jnp.arange(len(a)) * _TERMS_AT_ONCE % _PROMOTED_AFTER == 0)
    (_, lost), _ = lax.scan(instruction, (zeros, zeros), (a, b, starts_anew))
    return jnp.nan_to_num(lost / scale**2, posinf=0, neginf=0)
