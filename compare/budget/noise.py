"""Rounding-sized noise, for the points that a reference marks.

The noise is a hash of each value and its position. So it needs no key threaded through a reference's loops, it is the
same when a checkpointed vjp computes a value again, and a value that repeats at one place errs alike, as in a kernel.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

_SINGLE = 2.0**-24  # half an ulp of fp32
_SINGLE_TINY = 2.0**-126
_TIE = 8  # Choices that are within this many roundings of a tie can fall either way.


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

    def _error(self, x: Array, terms: int, working: bool, skip_exact: bool = False) -> Array:
        x = lax.stop_gradient(x)
        bits, size = lax.bitcast_convert_type(x, jnp.uint64), jnp.abs(x)
        # fp32 arithmetic: exp, rsqrt and division are good to about 2 ulp, and a long sum errs like a random walk.
        bound = jnp.where(size < _SINGLE_TINY, size, size * (_SINGLE * (3 + math.sqrt(terms))))
        if working:
            binade = lax.bitcast_convert_type(bits & np.uint64(0x7FF << 52), jnp.float64)
            rounding = jnp.minimum(size, self.half_ulp * jnp.maximum(binade, self.tiny))
            bound += jnp.where((bits & self.low_bits) == 0, 0, rounding) if skip_exact else rounding
        position = lax.iota(jnp.uint32, x.size).reshape(x.shape)
        h = (bits >> np.uint64(29)).astype(jnp.uint32) ^ (position * np.uint32(0x9E3779B1) + self.seed)
        for multiplier in (0x85EBCA6B, 0xC2B2AE35):
            h = (h ^ (h >> np.uint32(15))) * np.uint32(multiplier)
        return jnp.where(jnp.isfinite(x), bound * ((h + self.phase).astype(jnp.float64) * 2.0**-31 - 1), 0)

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

    def single(self, x: Array, terms: int = 1) -> Array:
        return self._on_cotangent(x + self._error(x, terms, False), terms, False)

    def dot(self, spec: str, a: Array, b: Array) -> Array:
        """An operand that the working dtype holds exactly, such as a weight, is not rounded again."""
        result = spec.split("->")[1]
        second = spec.split("->")[0].split(",")[1]
        terms = math.prod(n for letter, n in zip(second[::-1], b.shape[::-1], strict=False) if letter not in result)
        a, b = (x + self._error(x, terms, True, skip_exact=True) for x in (a, b))
        return self._on_cotangent(jnp.einsum(spec, a, b), terms, True, skip_exact=True)

    def _tie(self, terms: int) -> Array:
        return _TIE * (self.half_ulp + _SINGLE * (3 + math.sqrt(terms)))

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
    # tf32 has 10 bits after the point, but tensor cores truncate to it, which can cost a whole ulp.
    half_ulp = 2.0**-10 if tf32 and dtype == torch.float32 else info.eps / 2
    low_bits = np.uint64(max(1, round(2 * half_ulp * 2**52)) - 1)
    return [
        Noise(np.uint32(seed % 2**32), np.int32(i), np.uint32(i * 2**32 // count), half_ulp, info.tiny, low_bits)
        for i in range(count)
    ]
