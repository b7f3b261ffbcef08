"""The triangular solve of KDA's chunkwise form."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .fp64 import jit64, wide
from .marks import EXACT, Marks
from .packing import Packing


@jax.custom_jvp
def _substitute(A: Array) -> Array:
    """Row i of X = (I + A)^-1 is e_i - A[i] X, where A[i] reads earlier rows only.

    A GPU leaves that to JAX's own triangular solve, since each row would be a launch. A CPU must not: with 2 cores, a
    vjp through a batch of those solves can hang (jaxlib 0.10.2).
    """

    def row(i: Array, X: Array) -> Array:
        return X.at[..., i, :].add(-(A[..., i, :, None] * X).sum(-2))

    return jax.lax.platform_dependent(
        jnp.broadcast_to(jnp.eye(A.shape[-1]), A.shape),
        cuda=lambda I: jax.lax.linalg.triangular_solve(A, I, left_side=True, lower=True, unit_diagonal=True),
        default=lambda I: jax.lax.fori_loop(0, A.shape[-1], row, I),
    )


@_substitute.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    X = _substitute(primals[0])
    return X, -X @ tangents[0] @ X


def inverse_of_identity_plus(A: Array, marks: Marks) -> Array:
    """(I + A)^-1 for the strictly lower part of A [..., C, C]."""
    return _substitute(marks.stored(jnp.tril(A, -1), A.shape[-1]))


@jit64
def solve_tril(
    A: Array, cu_seqlens: Sequence[int] | None = None, output_dtype: Any = None, *, marks: Marks = EXACT
) -> Array:
    """(I + A)^-1 for blocks [B, T, H, C], in the same layout. It is fp64 whatever `output_dtype` says."""
    B, T, _, C = A.shape
    packing = Packing(B, T, C, cu_seqlens)
    inverse = inverse_of_identity_plus(packing.chunked(wide(A)).swapaxes(2, 3), marks)
    below = marks.stored(jnp.tril(inverse, -1), C)  # Substitution feeds these to further products.
    return packing.unchunked((jnp.eye(C) + below).swapaxes(2, 3))
