"""Sums, extremes and rankings along axes."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from torch import Tensor

from ..nodes import Node
from .entries import as_held, translates

Dims = int | Sequence[int] | None


def _axes(x: Array, dim: Dims) -> tuple[int, ...] | None:
    """No axis at all means every axis. The caller reshapes each result, so `keepdim` need not be followed."""
    if isinstance(dim, int):
        dim = [dim]
    return tuple(dim) if dim and x.ndim else None


def _reducing(function: Callable[..., Array], in_result_dtype: bool = False) -> Callable[..., Array]:
    def run(node: Node, x: Array, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Array:
        return function(as_held(x, node) if in_result_dtype else x, axis=_axes(x, dim))

    return run


for _name in ("sum", "mean", "prod"):
    translates(_name, sees_node=True)(_reducing(getattr(jnp, _name), in_result_dtype=True))
for _name in ("amax", "amin", "any", "all"):
    translates(_name, sees_node=True)(_reducing(getattr(jnp, _name)))
translates("logsumexp", sees_node=True)(_reducing(jax.nn.logsumexp, in_result_dtype=True))
translates("max.default")(jnp.max)
translates("min.default")(jnp.min)
translates("argmax")(lambda x, dim=None, keepdim=False: jnp.argmax(jnp.atleast_1d(x), dim))
translates("argmin")(lambda x, dim=None, keepdim=False: jnp.argmin(jnp.atleast_1d(x), dim))
# On a GPU these two may be asked to widen fp16 themselves, which torch refuses for fp64.
translates("_softmax", in_torch=lambda x, dim, widens: x.softmax(dim))(
    lambda x, dim, widens: jax.nn.softmax(jnp.atleast_1d(x), dim)
)
translates("_log_softmax", in_torch=lambda x, dim, widens: x.log_softmax(dim))(
    lambda x, dim, widens: jax.nn.log_softmax(jnp.atleast_1d(x), dim)
)


def _running(function: Callable[[Array, int], Array]) -> Callable[..., Array]:
    def run(node: Node, x: Array, dim: int, dtype: object = None) -> Array:
        return function(jnp.atleast_1d(as_held(x, node)), dim % max(x.ndim, 1))

    return run


translates("cumsum", sees_node=True)(_running(lax.cumsum))
translates("cumprod", sees_node=True)(_running(lax.cumprod))
translates("logcumsumexp", sees_node=True)(_running(lax.cumlogsumexp))
translates("cummax", results=1)(lambda x, dim: (lax.cummax(x, dim % x.ndim),))
translates("cummin", results=1)(lambda x, dim: (lax.cummin(x, dim % x.ndim),))


@translates("var.correction")
def _variance(x: Array, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Array:
    return jnp.var(x, _axes(x, dim), correction=1 if correction is None else correction)


@translates("linalg_vector_norm")
def _norm(x: Array, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Array:
    """The norm of zeros has a derivative of 0 in torch, where a plain root would give NaN."""
    axes = _axes(x, dim)
    if math.isinf(ord):
        return jnp.abs(x).max(axes) if ord > 0 else jnp.abs(x).min(axes)
    if ord in (0, 1):
        return (jnp.abs(x) if ord else x != 0).sum(axes)
    total = (jnp.square(x) if ord == 2 and not jnp.iscomplexobj(x) else jnp.abs(x) ** ord).sum(axes)
    safe = jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, 0, jnp.sqrt(safe) if ord == 2 else safe ** (1 / ord))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _extreme_at(largest: bool, dim: int, x: Array, ids: Array) -> Array:
    """The value does not depend on how a near tie falls. As in torch, the whole gradient goes to the chosen place."""
    return x.max(dim, keepdims=True) if largest else x.min(dim, keepdims=True)


@_extreme_at.defjvp
def _of_the_chosen(largest: bool, dim: int, given: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    return _extreme_at(largest, dim, *given), jnp.take_along_axis(tangents[0], given[1], dim)


def extreme(largest: bool, x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    """Return the largest or the least values along an axis, and their first places."""
    ids = (jnp.argmax if largest else jnp.argmin)(x, dim, keepdims=True)
    return _extreme_at(largest, dim, x, ids), ids


translates("max.dim")(functools.partial(extreme, True))
translates("min.dim")(functools.partial(extreme, False))


def _stable_sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Sequence[Tensor]:
    return x.sort(dim=dim, descending=descending, stable=True)


def _stable_topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    return [each.narrow(dim, 0, k) for each in _stable_sort(x, dim, largest)]


def _reversed_order(x: Array) -> Array:
    return -x if jnp.issubdtype(x.dtype, jnp.floating) else ~x


@translates("sort", in_torch=_stable_sort)
def _sort(x: Array, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Array, Array]:
    axis = dim % x.ndim
    keys = _reversed_order(x) if descending else x
    _, ids = lax.sort((lax.stop_gradient(keys), lax.broadcasted_iota(jnp.int32, x.shape, axis)), axis, num_keys=1)
    return jnp.take_along_axis(x, ids, axis), ids


@translates("topk", in_torch=_stable_topk)
def _topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Array, Array]:
    keys = jnp.moveaxis(x if largest else _reversed_order(x), dim, -1)
    ids = jnp.moveaxis(lax.top_k(lax.stop_gradient(keys), k)[1], -1, dim)
    return jnp.take_along_axis(x, ids, dim), ids


@translates("nonzero", sees_node=True, in_torch=lambda x: x.nonzero().contiguous())
def _nonzero(node: Node, x: Array) -> Array:
    """The count is the truth's. If a near tie makes it fewer, the spare indices lie out of range and reach nothing."""
    assert node.shape is not None
    return jnp.stack(jnp.nonzero(x, size=node.shape[0], fill_value=x.shape), -1)
