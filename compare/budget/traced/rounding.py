"""How much noise each kind of step gets, at one level of precision."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from ..noise import SINGLE, SINGLE_STEP, half_ulp_of, rounding_bound, uniform

# Near ties are sought with this many times the noise, so that a few dozen runs fall each way that a kernel may.
_TIE_GAIN = 4


class Level(NamedTuple):
    """Which steps an honest kernel rounds. With only `working` set, this is a fused kernel."""

    working: torch.dtype  # of a matmul's operands, and of what a backward reads back
    tf32: bool = False
    tensor_cores: bool = False  # They truncate as they accumulate.
    eager: bool = False  # Each result is rounded to the dtype that promotion gives it.
    # These two describe faults, and serve to explain a failure.
    everything: bool = False  # Each input and each result is rounded to the working dtype.
    narrow_sums: bool = False  # Sums are kept in the working dtype.

    @property
    def rounds_results(self) -> bool:
        return self.eager or self.everything

    def held_in(self, dtype: torch.dtype | None) -> torch.dtype | None:
        """The dtype narrower than fp32, if any, that a result with this dtype in eager code is rounded to."""
        dtype = self.working if self.everything else dtype if self.eager else None
        return dtype if dtype is not None and dtype.itemsize < 4 else None


def _by_parts(change: Callable[[Array], Array], x: Array) -> Array:
    return lax.complex(change(x.real), change(x.imag)) if jnp.iscomplexobj(x) else change(x)


class Rounding:
    """One draw of noise. Each method returns its fp64 array with the noise added."""

    def __init__(self, level: Level, seed: Array, seeks_ties: bool = False) -> None:
        self.level, self._seed, self._seeks_ties = level, seed, seeks_ties
        self._gain, self._sites = _TIE_GAIN if seeks_ties else 1, itertools.count(1)

    def _uniform(self, x: Array, by_place: bool) -> Array:
        """As with real rounding, equal values err alike at one step, unless it is `by_place` or ties are sought."""
        site = np.uint32(next(self._sites) * 0x9E3779B1 % 2**32)
        return uniform(x, self._seed + site, by_place or self._seeks_ties)

    def relative(self, x: Array, bound: Any, by_place: bool = False) -> Array:
        return _by_parts(lambda y: y * (1 + self._gain * bound * self._uniform(y, by_place)), x)

    def stored(self, x: Array, dtype: torch.dtype, even_exact: bool = False, tf32: bool = False) -> Array:
        """Rounded to `dtype`. A value that it holds, but for fp32 noise, stays as it is unless `even_exact`."""
        half_ulp = half_ulp_of(dtype, tf32)
        if half_ulp <= SINGLE:
            return self.relative(x, SINGLE, even_exact)

        def rounded(y: Array) -> Array:
            bits, blur = lax.bitcast_convert_type(y, jnp.uint64), np.uint64(2**32)
            exact = (bits + blur) & np.uint64(round(half_ulp * 2**53) - 1) < 2 * blur
            keep = ~jnp.isfinite(y) if even_exact else exact & (jnp.abs(y) >= torch.finfo(dtype).tiny)
            bound = rounding_bound(y, half_ulp, torch.finfo(dtype).tiny)
            if even_exact or self._seeks_ties:
                return jnp.where(keep, y, y + self._gain * bound * self._uniform(y, True))
            # To a grid that is shifted at random, so that values within an ulp of each other err together.
            place = y / (2 * bound) + self._uniform(jnp.zeros(()), False)
            return jnp.where(keep | (y == 0), y, y + 2 * bound * (jnp.round(place) - place))

        return _by_parts(rounded, x)

    def operand(self, x: Array, even_exact: bool) -> Array:
        """On its way into a tensor core."""
        return self.stored(x, self.level.working, even_exact, self.level.tf32)

    def read_back(self, x: Array) -> Array:
        """Computed, saved in the working dtype, and read again."""
        return self.relative(self.stored(x, self.level.working, even_exact=True), SINGLE_STEP * SINGLE, by_place=True)

    def result(self, x: Array, dtype: torch.dtype | None, accumulated: Any = None) -> Array:
        """Of any arithmetic. `dtype` is the one that eager code holds it in, and `accumulated` a sum's own error."""
        narrow, step = self.level.held_in(dtype), SINGLE_STEP * SINGLE
        if accumulated is not None:
            x = self.relative(x, (accumulated**2 + step**2) ** 0.5, by_place=True)
        return self.stored(x, narrow) if narrow else self.relative(x, step) if accumulated is None else x

    def sum_bound(self, terms: Any, matmul: bool = False) -> Any:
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
        """Moved by far less than any rounding, so that equal values, zeros and infinities too, fall in some order."""
        if jnp.iscomplexobj(x):
            return x
        y = jnp.clip(x, -1e300, 1e300)
        return y + (jnp.abs(y) * 2.0**-40 + 1e-290) * self._uniform(y, True)
