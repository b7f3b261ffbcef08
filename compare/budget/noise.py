"""Rounding-sized noise, for the points that a reference marks.

The noise is a hash of each value and its position. So it needs no key threaded through a reference's loops, it is the
same when a checkpointed vjp computes a value again, and a value that repeats at one place errs alike, as in a kernel.
It is written in `lax`, which JAX traces sooner than `jnp`: a reference and its vjp have dozens of marks.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

SINGLE = 2.0**-24  # half an ulp of fp32
SINGLE_STEP = 3  # of those, for one step of fp32 arithmetic: exp, rsqrt and division are good to about 2 ulp
_SINGLE_TINY = 2.0**-126
_SHORT = 128  # A sum of one sign with no more terms stays within the noise that it has anyway.
Bits = np.uint64 | Array  # a mask over the bits of an fp64 value
ALL_BITS = np.uint64(2**64 - 1)
_TIE = 8  # Choices that are within this many roundings of a tie can fall either way.


def half_ulp_of(dtype: torch.dtype, tf32: bool = False) -> float:
    """Half an ulp at 1. For tf32 it is a whole ulp of its 10 bits, since tensor cores truncate to it."""
    return 2.0**-10 if tf32 and dtype == torch.float32 else torch.finfo(dtype).eps / 2


def _summed_over(letters: str, shape: tuple[int, ...], kept: str) -> int:
    """How many elements lie along those axes of an einsum's term that `kept` lacks."""
    return math.prod(n for letter, n in zip(letters[::-1], shape[::-1], strict=False) if letter not in kept)


def rounding_bound(x: Array, half_ulp: Any, tiny: Any) -> Array:
    """The most that rounding moves x, in a dtype with that half-ulp at 1 and that smallest normal number."""
    exponent = lax.bitwise_and(lax.bitcast_convert_type(x, jnp.uint64), np.uint64(0x7FF << 52))
    return lax.min(lax.abs(x), lax.mul(half_ulp, lax.max(lax.bitcast_convert_type(exponent, jnp.float64), tiny)))


def bits_lacking_in(dtype: torch.dtype, tf32: bool = False) -> np.uint64:
    """A mask of the bits of an fp64 significand that this dtype does not have."""
    return np.uint64(max(1, round(2 * half_ulp_of(dtype, tf32) * 2**52)) - 1)


def uniform(x: Array, seed: Any, phase: Any = np.uint32(0), hashed_bits: Bits = ALL_BITS) -> Array:  # noqa: B008
    """A number from -1 to 1 for each value: a hash of the seed, of the value as fp32 sees it, and of its position."""
    seed = lax.add(lax.mul(lax.reshape(lax.iota(jnp.uint32, x.size), x.shape), np.uint32(0x9E3779B1)), seed)
    h = lax.bitcast_convert_type(x, jnp.uint64)
    if hashed_bits is not ALL_BITS:
        h = lax.bitwise_and(h, hashed_bits)
    h = lax.shift_right_logical(h, np.uint64(29))
    h = lax.bitwise_xor(lax.convert_element_type(h, jnp.uint32), seed)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        h = lax.mul(lax.bitwise_xor(h, lax.shift_right_logical(h, np.uint32(15))), np.uint32(multiplier))
    return lax.sub(lax.mul(lax.convert_element_type(lax.add(h, phase), jnp.float64), 2.0**-31), 1.0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Noise:
    """One draw of noise, with the methods of `jax_ref.Marks`. Fields are traced, so it is compiled once."""

    seed: Any
    index: Any  # which draw this is
    phase: Any  # Draws shift each error through its range, so a few of them cover it evenly.
    half_ulp: Any  # of the working dtype, at 1
    tiny: Any  # its smallest normal number
    low_bits: Any  # the bits of an fp64 significand that it lacks
    adds_up: Any = False  # whether `alike` differs from `stored`
    # The bits of a value that decide its noise. With only the working dtype's, a value that moves by less than an ulp
    # keeps its error, as it does in a kernel.
    hashed_bits: Any = ALL_BITS

    def _error(self, x: Array, terms: int, working: bool, skip_exact: bool = False) -> Array:
        return self._error_of(lax.stop_gradient(x), terms, working, skip_exact)

    @functools.partial(jax.jit, static_argnums=(2, 3, 4))  # It is then traced once for each shape, not for each mark.
    def _error_of(self, x: Array, terms: int, working: bool, skip_exact: bool) -> Array:
        size, zeros = lax.abs(x), lax.full_like(x, 0)
        # A long sum errs like a random walk.
        bound = lax.select(lax.lt(size, _SINGLE_TINY), size, lax.mul(size, SINGLE * (SINGLE_STEP + math.sqrt(terms))))
        if working:
            rounding = rounding_bound(x, self.half_ulp, self.tiny)
            if skip_exact:
                lacking = lax.bitwise_and(lax.bitcast_convert_type(x, jnp.uint64), self.low_bits)
                rounding = lax.select(lax.eq(lacking, np.uint64(0)), zeros, rounding)
            bound = lax.add(bound, rounding)
        share = uniform(x, self.seed, self.phase, self.hashed_bits if working else ALL_BITS)
        return lax.select(lax.is_finite(x), lax.mul(bound, share), zeros)

    def _on_cotangent(self, x: Array, terms: int, working: bool, skip_exact: bool = False) -> Array:
        @jax.custom_vjp
        def through(noise: Noise, y: Array) -> Array:
            return y

        through.defvjp(
            lambda noise, y: (y, noise), lambda noise, dy: (None, dy + noise._error(dy, terms, working, skip_exact))
        )
        return through(self, x)

    def stored(self, x: Array, terms: int = 1) -> Array:
        return self._on_cotangent(x + self._error(x, terms, True), terms, True)

    def alike(self, x: Array) -> Array:
        """Round to the dtype's grid, shifted by this draw's phase. The errors are as large as `stored`'s."""
        bound = rounding_bound(fixed := lax.stop_gradient(x), self.half_ulp, self.tiny)
        error = bound * (1 - 2 * ((fixed / (2 * bound) + self.phase * 2.0**-32) % 1))
        return jnp.where(self.adds_up & jnp.isfinite(error), self.single(x) + error, self.stored(x))

    def single(self, x: Array, terms: int = 1) -> Array:
        return self._on_cotangent(x + self._error(x, terms, False), terms, False)

    def dot(self, spec: str, a: Array, b: Array) -> Array:
        """An operand that the working dtype holds exactly, such as a weight, is not rounded again."""
        operands, result = spec.split("->")
        first, second = operands.split(",")
        terms = _summed_over(second, b.shape, result)
        a, b = (x + self._error(x, terms, True, skip_exact=True) for x in (a, b))
        y = jnp.einsum(spec, a, b)
        # In the backward, each operand's gradient is a sum over the axes of the result that the operand lacks.
        a, b = (self._accumulated(x, 1, _summed_over(result, y.shape, own)) for x, own in ((a, first), (b, second)))
        return self._on_cotangent(self._accumulated(jnp.einsum(spec, a, b), terms, 1), terms, True, skip_exact=True)

    def _accumulated(self, x: Array, terms: int, gradient_terms: int) -> Array:
        """Noise on the terms averages out, which understates a sum of one sign: that errs in step with its result."""

        def summed(noise: Noise, y: Array, n: int) -> Array:
            step = SINGLE * math.sqrt(n) / 2
            return y * (1 + step * uniform(lax.stop_gradient(y), ~noise.seed, phase=noise.phase)) if n > _SHORT else y

        @jax.custom_vjp
        def through(noise: Noise, y: Array) -> Array:
            return y

        through.defvjp(lambda noise, y: (y, noise), lambda noise, dy: (None, summed(noise, dy, gradient_terms)))
        return summed(self, through(self, x) if gradient_terms > _SHORT else x, terms)

    def _tie(self, terms: int) -> Array:
        return _TIE * (self.half_ulp + SINGLE * (SINGLE_STEP + math.sqrt(terms)))

    def argmax(self, x: Array) -> Array:
        """The draws take the candidates of a near tie in turn, so that none is missed by chance."""
        near = x >= x.max() - self._tie(x.size) * jnp.abs(x.max())
        return jnp.argsort(-x)[self.index % jnp.maximum(near.sum(), 1)]

    def sign(self, x: Array, scale: Array) -> Array:
        """Near zero, each sign is flipped in half of the draws."""
        flipped = (self.index >> (jnp.arange(x.size).reshape(x.shape) % 4)) & 1
        return jnp.sign(x) * jnp.where((jnp.abs(x) < self._tie(1) * scale) & (flipped == 1), -1, 1)


def noise_draws(seed: int, count: int, dtype: torch.dtype, tf32: bool = False) -> list[Noise]:
    info = torch.finfo(dtype)
    half_ulp, low_bits = half_ulp_of(dtype, tf32), bits_lacking_in(dtype, tf32)
    return [
        Noise(np.uint32(seed % 2**32), np.int32(i), np.uint32(i * 2**32 // count), half_ulp, info.tiny, low_bits)
        for i in range(count)
    ]
