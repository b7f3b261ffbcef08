"""From tokens [B, T, ...], batched or packed, to chunks [chunk, sequence, C, ...] and back.

Sequences are padded with zeros. A token with a zero gate and a zero beta leaves the state as it is.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def over_chunks(step: Callable[[Array, Any], tuple[Array, Any]], S: Array, chunks: Any) -> tuple[Array, Any]:
    """`jax.lax.scan`, whose vjp keeps only the state before each chunk and computes the rest again."""
    if len(jax.tree.leaves(chunks)[0]) > 1:
        return jax.lax.scan(jax.checkpoint(step), S, chunks)
    S, out = step(S, jax.tree.map(lambda x: x[0], chunks))  # This needs no more memory, and compiles far sooner.
    return S, jax.tree.map(lambda x: x[None], out)


class Packing:
    def __init__(self, B: int, T: int, C: int | None, cu_seqlens: Sequence[int] | None) -> None:
        """With no C, chunks are 64 tokens long, or as long as the longest sequence if that is less."""
        bounds = np.arange(B + 1) * T if cu_seqlens is None else np.asarray(cu_seqlens)
        self.lengths = lengths = np.diff(bounds)
        C = C or int(np.clip(lengths.max(), 1, 64))
        chunks = max(1, -(-int(lengths.max()) // C))
        self.tokens, self.sequences = (B, T), len(lengths)
        offset = np.arange(chunks * C).reshape(chunks, 1, C)
        self.real = real = offset < lengths[:, None]
        self._source = np.where(real, bounds[:-1, None] + offset, B * T)  # Out of range reads as zero.
        self._target = np.full(B * T, real.size)
        self._target[self._source[real]] = np.flatnonzero(real)
        self._in_use = np.nonzero(real[:, :, 0].T)[::-1]

    def chunked(self, x: Array) -> Array:
        return jnp.take(x.reshape(-1, *x.shape[2:]), self._source, axis=0, fill_value=0)

    def unchunked(self, x: Array) -> Array:
        """The inverse of `chunked`. Tokens that are in no sequence are zero."""
        rows = jnp.take(x.reshape(-1, *x.shape[3:]), self._target, axis=0, fill_value=0)
        return rows.reshape(*self.tokens, *x.shape[3:])

    def listed(self, x: Array) -> Array:
        """[chunk, sequence, ...] as one row for each chunk that holds tokens, sequence by sequence."""
        return x[self._in_use]

    def unlisted(self, rows: Array, fill: float) -> Array:
        return jnp.full((*self._source.shape[:2], *rows.shape[1:]), fill, rows.dtype).at[self._in_use].set(rows)
