"""Ops that move, select or cast values, and the steps that a recording has of its own."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from ...traced.casts import held_in
from .. import views
from ..nodes import Data, Node
from .entries import as_held, jax_dtype, translates

translates("read")(views.read)
translates("write")(views.write)
translates("stop_gradient")(lax.stop_gradient)
translates("item")(lambda results, index: results[index])
translates("clone")(lambda x, memory_format=None: x)
translates("full", sees_node=True)(lambda node, value: jnp.broadcast_to(as_held(value, node), node.shape))
translates("flip")(lambda x, dims: jnp.flip(x, dims) if x.ndim else x)
translates("repeat")(jnp.tile)
translates("stack")(lambda parts, dim=0: jnp.stack(parts, dim))


@translates("constant")
def _constant(data: Data) -> Array:
    return jnp.asarray(data.array)


@translates("cast", sees_node=True)
def _cast(node: Node, x: Array, before: torch.dtype, kernel_may_round: bool) -> Array:
    assert node.dtype is not None
    if not node.dtype.is_floating_point:
        return x.real if before.is_complex and not node.dtype.is_complex else x
    if node.dtype.itemsize == 1:  # Rounding to fp8 is part of the maths.
        return x.astype(jax_dtype(node.dtype))
    before = before if before.is_floating_point and before.itemsize > 1 else node.dtype
    return held_in(as_held(x.real, node), node.dtype, before, node.dtype if kernel_may_round else None)


@translates("reinterpret", sees_node=True)
def _reinterpret(node: Node, whole: Array, order: Sequence[int], before: torch.dtype) -> Array:
    flat, dtype = whole.transpose(order).reshape(-1), node.dtype
    assert dtype is not None
    if dtype.is_complex:
        return lax.complex(flat[::2], flat[1::2])
    if before.is_complex:
        return jnp.stack([flat.real, flat.imag], -1)
    return flat.astype(jax_dtype(before)).view(jax_dtype(dtype))


@translates("cat", sees_node=True)
def _cat(node: Node, parts: Sequence[Array], dim: int = 0) -> Array:
    """torch passes over an empty vector, whatever the others' shapes are."""
    return jnp.concatenate([as_held(x, node) for x in parts if x.size] or parts[:1], dim)


@translates("constant_pad_nd")
def _pad(x: Array, pad: Sequence[int], value: float = 0) -> Array:
    from_the_last = [(before, after, 0) for before, after in zip(pad[::2], pad[1::2], strict=True)]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(from_the_last)) + from_the_last[::-1])


def _as_index(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@translates("index")
def _index(x: Array, indices: Sequence[Array | None]) -> Array:
    return x[_as_index(indices)]


@translates("index_put")
def _index_put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False) -> Array:
    places = x.at[_as_index(indices)]
    return places.add(values) if accumulate else places.set(values)


@translates("embedding")
def _embedding(weight: Array, ids: Array, padding_idx: int = -1, *unused: bool) -> Array:
    rows = weight[ids]
    return rows if padding_idx < 0 else jnp.where((ids == padding_idx)[..., None], lax.stop_gradient(rows), rows)


def _along(index: Array, dim: int) -> tuple[Array, ...]:
    """Return an index for each axis. `index` may be shorter than the tensor along any of them."""
    indices = list(jnp.indices(index.shape, sparse=True))
    indices[dim] = index
    return tuple(indices)


@translates("gather")
def _gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    return jnp.atleast_1d(x)[_along(jnp.atleast_1d(index), dim)]


def _source(source: Array | float, index: Array) -> Array | float:
    return source[tuple(map(slice, index.shape))] if isinstance(source, Array) and source.ndim else source


@translates("scatter")
def _scatter(x: Array, dim: int, index: Array, source: Array | float, reduce: str | None = None) -> Array:
    places = x.at[_along(index, dim)]
    return getattr(places, reduce or "set")(jnp.asarray(_source(source, index), x.dtype))


translates("scatter_add")(lambda x, dim, index, source: _scatter(x, dim, index, source, "add"))


@translates("scatter_reduce")
def _scatter_reduce(x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool = True) -> Array:
    method = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}[reduce]
    if not include_self:
        least, most = (-jnp.inf, jnp.inf) if jnp.issubdtype(x.dtype, jnp.floating) else (source.min(), source.max())
        x = _scatter(x, dim, index, {"add": 0, "multiply": 1, "max": least, "min": most}[method])
    result = _scatter(x, dim, index, source, method)
    if reduce != "mean":
        return result
    return result / _scatter(jnp.full(x.shape, int(include_self)), dim, index, 1, "add").clip(min=1)
