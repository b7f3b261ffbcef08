"""Matrix products, solves and Fourier transforms."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from ..nodes import Node
from .elementwise import Operand, scaled
from .entries import as_held, translates


@translates("_int_mm", sees_node=True)
@translates("mm", "bmm", "mv", "dot", sees_node=True, in_torch=lambda a, b, out_dtype=None: a @ b)
def _product(node: Node, a: Array, b: Array, out_dtype: object = None) -> Array:
    return as_held(a, node) @ as_held(b, node)


@translates("addmm", "baddbmm", "addmv")
def _added_product(x: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Operand:
    product = scaled(a @ b, alpha)
    return product if beta == 0 else product + scaled(x, beta)


@translates("sum_of_products")
def _sum_of_products(a: Array, b: Array, left: Sequence[int], right: Sequence[int], summed: Sequence[int]) -> Array:
    """`left` and `right` are the operands' shapes, with as many axes as their product has."""
    of_a, of_b = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (left, right))
    kept = sorted({*of_a, *of_b} - set(summed))
    return jnp.einsum(a.squeeze(), of_a, b.squeeze(), of_b, kept)


@translates("linalg_solve_triangular")
def _solve_triangular(a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False) -> Array:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return lax.linalg.triangular_solve(a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular)


translates("linalg_inv_ex", results=1)(lambda a, check_errors=False: (jnp.linalg.inv(a),))
translates("linalg_cholesky_ex", results=1)(
    lambda a, upper=False, check_errors=False: (jnp.linalg.cholesky(a, upper=upper),)
)


@translates("_linalg_solve_ex", results=1)
def _solve(a: Array, b: Array, left: bool = True, check_errors: bool = False) -> tuple[Array]:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return (jnp.linalg.solve(a, b[..., None])[..., 0],)
    return (jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT,)


# torch says what a transform is divided by: nothing, the root of its length, or that length.
_FORWARD_NORMS, _INVERSE_NORMS = ("backward", "ortho", "forward"), ("forward", "ortho", "backward")


@translates("_fft_r2c")
def _from_real(x: Array, dim: Sequence[int], normalization: int, onesided: bool) -> Array:
    return (jnp.fft.rfftn if onesided else jnp.fft.fftn)(x, axes=dim, norm=_FORWARD_NORMS[normalization])


@translates("_fft_c2r", sees_node=True)
def _to_real(node: Node, x: Array, dim: Sequence[int], normalization: int, last_dim_size: int) -> Array:
    assert node.shape is not None
    return jnp.fft.irfftn(x, [node.shape[axis] for axis in dim], dim, _INVERSE_NORMS[normalization])


@translates("_fft_c2c")
def _complex_transform(x: Array, dim: Sequence[int], normalization: int, forward: bool) -> Array:
    if forward:
        return jnp.fft.fftn(x, axes=dim, norm=_FORWARD_NORMS[normalization])
    return jnp.fft.ifftn(x, axes=dim, norm=_INVERSE_NORMS[normalization])
