"""How much noise each kind of step gets, at one level of precision."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from ..noise import ALL_BITS, SINGLE, SINGLE_STEP, Bits, half_ulp_of, rounding_bound, uniform
from .fp8_sums import Axes, lost_in_summing

Size = float | Array  # of an error or of a sum. Some are known only as the program runs.
# Near ties are sought with this many times the noise, so that a few dozen runs fall each way that a kernel may.
TIE_GAIN = 4
_E4M3 = torch.finfo(torch.float8_e4m3fn)


class Level(NamedTuple):
    """Which steps an honest kernel rounds. With only `working` set, this is a fused kernel."""

    working: torch.dtype  # of a matmul's operands, and of what a backward reads back
    tf32: bool = False
    tensor_cores: bool = False  # They truncate as they accumulate.
    eager: bool = False  # Each result is rounded to the dtype that promotion gives it.
    # These two describe faults, and serve to explain a failure.
    everything: bool = False  # Each input and each result is rounded to the working dtype.
    narrow_sums: bool = False  # Sums are kept in the working dtype.
    # These two must be declared.
    fp8_operands: bool = False  # A matmul's operands are rounded to e4m3.
    fast_accum: bool = False  # Sums of fp8 products are never promoted: see `fp8_sums.py`.

    @property
    def name(self) -> str:
        if self.eager:
            return "eager"
        if self.fp8_operands:
            return "fp8"
        return "fast_accum" if self.fast_accum else "fused"

    @property
    def rounds_results(self) -> bool:
        return self.eager or self.everything

    @property
    def rounds_operands(self) -> bool:
        """Whether a matmul's operands have fewer digits than fp32."""
        return half_ulp_of(self.working, self.tf32) > SINGLE

    def held_in(self, dtype: torch.dtype | None) -> torch.dtype | None:
        """The dtype narrower than fp32, if any, that a result with this dtype in eager code is rounded to."""
        if self.everything:
            dtype = self.working
        return dtype if self.rounds_results and dtype is not None and dtype.itemsize < 4 else None


def _by_parts(change: Callable[[Array], Array], x: Array) -> Array:
    return lax.complex(change(x.real), change(x.imag)) if jnp.iscomplexobj(x) else change(x)


def _hashed(x: Array, seed: Array, by_place: bool, hashed_bits: Bits = ALL_BITS) -> Array:
    """A number from -1 to 1 for each value. Equal values get the same, as in rounding, unless it is `by_place`."""
    if by_place:
        return uniform(x, seed, hashed_bits=hashed_bits)
    bits = (lax.bitcast_convert_type(x, jnp.uint64) >> np.uint64(29)).astype(jnp.uint32)
    return 2.0**-31 * lax.bitcast_convert_type((bits ^ seed) * np.uint32(0x9E3779B1), jnp.int32).astype(jnp.float64)


# These three are jitted so that each is traced once for each shape, and not once for each of a reference's steps.
@functools.partial(jax.jit, static_argnames="by_place")
def _relative(x: Array, seed: Array, bound: Size, by_place: bool) -> Array:
    return x * (1 + bound * _hashed(x, seed, by_place))


@functools.partial(jax.jit, static_argnames=("half_ulp", "tiny", "gain", "by_place"))
def anywhere(
    x: Array,
    seed: Array,
    half_ulp: float,
    tiny: float,
    gain: float,
    by_place: bool = True,
    hashed_bits: Bits = ALL_BITS,
) -> Array:
    """Move each value to anywhere within half an ulp of it."""
    return jnp.where(
        jnp.isfinite(x), x + gain * rounding_bound(x, half_ulp, tiny) * _hashed(x, seed, by_place, hashed_bits), x
    )


@functools.partial(jax.jit, static_argnames=("half_ulp", "tiny", "gain"))
def _to_a_grid(x: Array, seed: Array, half_ulp: float, tiny: float, gain: float) -> Array:
    """Round to a grid that is shifted at random, so that values within an ulp of each other err together.

    A value that is on the dtype's own grid, but for fp32 noise, stays as it is.
    """
    bits, blur = lax.bitcast_convert_type(x, jnp.uint64), np.uint64(2**32)
    exact = ((bits + blur) & np.uint64(round(half_ulp * 2**53) - 1) < 2 * blur) & (jnp.abs(x) >= tiny)
    if gain != 1:  # Ties are sought, so neighbours must be able to change places.
        return jnp.where(exact, x, anywhere(x, seed, half_ulp, tiny, gain))
    ulp = 2 * rounding_bound(x, half_ulp, tiny)
    place = x / ulp + uniform(jnp.zeros(()), seed)
    return jnp.where(exact | (x == 0), x, x + ulp * (jnp.round(place) - place))


class Rounding:
    """One draw of noise. Each method returns its fp64 array with the noise added."""

    def __init__(self, level: Level, seed: Array, seeks_ties: bool = False, hashed_bits: Bits = ALL_BITS) -> None:
        """`hashed_bits` is as in `Noise`."""
        self._hashed_bits = hashed_bits
        self.level, self._seed, self.seeks_ties = level, seed, seeks_ties
        self._gain, self._steps = TIE_GAIN if seeks_ties else 1, itertools.count(1)

    def _next_seed(self) -> Array:
        return lax.mul(self._seed, np.uint32(pow(0x85EBCA6B, next(self._steps), 2**32)))

    def relative(self, x: Array, bound: Size, by_place: bool = False) -> Array:
        by_place |= self.seeks_ties
        return _by_parts(lambda y: _relative(y, self._next_seed(), self._gain * bound, by_place), x)

    def stored(self, x: Array, dtype: torch.dtype, even_exact: bool = False, tf32: bool = False) -> Array:
        """Round x to `dtype`. A value that it holds already stays as it is, unless `even_exact`."""
        half_ulp = half_ulp_of(dtype, tf32)
        rounded = functools.partial(anywhere, hashed_bits=self._hashed_bits) if even_exact else _to_a_grid
        if half_ulp <= SINGLE:
            return self.relative(x, SINGLE, even_exact)
        return _by_parts(lambda y: rounded(y, self._next_seed(), half_ulp, torch.finfo(dtype).tiny, self._gain), x)

    def operand(self, x: Array, even_exact: bool) -> Array:
        """Round x as on its way into a tensor core."""
        return self.stored(x, self.level.working, even_exact, self.level.tf32)

    def fp8_operand(self, x: Array, summed: Sequence[int] | None) -> Array:
        """Round x to e4m3, scaled as the least careful of honest kernels does it. A matmul sums over those axes.

        That kernel takes the tensor's largest value to the top of the range, or each sum's largest only to 1.
        """
        size = jnp.where(jnp.isfinite(x), jnp.abs(x), 0)
        largest = jnp.maximum(size.max(summed, keepdims=True, initial=0), size.max(initial=2.0**-900) / _E4M3.max)
        unit = 2 * rounding_bound(largest, 1.0, 0.0)
        return unit * self.stored(x / unit, torch.float8_e4m3fn)

    def lost_in_fp8_sums(self, a: Array, b: Array, dimension_numbers: tuple[Axes, Axes]) -> Array:
        """The error that tensor cores add to a `dot_general` of fp8, as [batch, row, column]."""
        return self._gain * lost_in_summing(a, b, self._next_seed(), dimension_numbers, not self.level.fast_accum)

    def term(self, x: Array) -> Array:
        """Round an operand that has an element for each term of the sum. Such arrays are the largest, so be cheap."""
        half_ulp, tiny = half_ulp_of(self.level.working, self.level.tf32), torch.finfo(self.level.working).tiny
        return _by_parts(lambda y: anywhere(y, self._next_seed(), half_ulp, tiny, self._gain, self.seeks_ties), x)

    def read_back(self, x: Array) -> Array:
        """Round x as if it were computed, saved in the working dtype, and read again."""
        return self.relative(self.stored(x, self.level.working, even_exact=True), SINGLE_STEP * SINGLE, by_place=True)

    def result(self, x: Array, dtype: torch.dtype | None, accumulated: Size | None = None) -> Array:
        """Round the result of some arithmetic. Eager code holds it in `dtype`. `accumulated` is a sum's own error."""
        narrow, step = self.level.held_in(dtype), SINGLE_STEP * SINGLE
        if accumulated is not None:
            x = self.relative(x, (accumulated**2 + step**2) ** 0.5)
        if narrow:
            return self.stored(x, narrow)
        return self.relative(x, step) if accumulated is None else x

    def sum_bound(self, terms: Size, matmul: bool = False) -> Size:
        """The relative error of accumulating. Its steps err independently, and add up like a random walk."""
        level = self.level
        if level.narrow_sums:  # A tensor core adds 16 terms at a time.
            return (terms / (16 if matmul else 1)) ** 0.5 / 2 * half_ulp_of(level.working)
        bound = terms**0.5 / 2
        if matmul and level.tensor_cores:  # These errors all have one sign, and so add up in full.
            bound += terms / (16 if level.working.itemsize < 4 else 8) / 2
        return bound * SINGLE

    def running(self, partial_sums: Array, accumulate: Callable[[Array], Array]) -> Array:
        """A running sum keeps the error of each step in all the later ones."""
        step = half_ulp_of(self.level.working) if self.level.narrow_sums else SINGLE
        return partial_sums + accumulate(jnp.nan_to_num(self.relative(partial_sums, step, True) - partial_sums))

    def untied(self, x: Array) -> Array:
        """Move x by far less than any rounding, so that equal values, also zeros and infinities, fall in some order."""
        if jnp.iscomplexobj(x):
            return x
        y = jnp.clip(x, -1e300, 1e300)
        return y + (jnp.abs(y) * 2.0**-40 + 1e-290) * uniform(y, self._next_seed())
