"""Reading and writing a strided view, as functions of the value that fills its storage."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class View(NamedTuple):
    """Where a tensor's elements lie, from its first one on."""

    order: tuple[int, ...]  # the axes of the storage's value, from the outermost in memory to the innermost
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def positions(self, offset: int | Array | np.ndarray) -> Array | np.ndarray:
        """Return each element's position in the storage. Several offsets give a further first axis."""
        found = np.zeros(self.shape, np.int64)
        for index, stride in zip(np.indices(self.shape, sparse=True), self.strides, strict=True):
            found = found + index * stride
        return (offset if np.ndim(offset) == 0 else np.reshape(offset, (-1, *[1] * found.ndim))) + found


class _Box(NamedTuple):
    """A view as a slice of the storage, once that has this shape."""

    shape: list[int]
    starts: list[int]
    sizes: list[int]
    axes: list[int]  # For each axis of the slice but the last, that of the view


def _as_box(elements: int, view: View, offset: int | Array | np.ndarray) -> _Box | None:
    if not isinstance(offset, int) or 0 in view.shape:
        return None
    axes = [
        axis for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)) if size > 1 and stride
    ]
    axes.sort(key=lambda axis: -view.strides[axis])
    inner = [*(view.strides[axis] for axis in axes), 1]
    box = _Box([], [], [*(view.shape[axis] for axis in axes), 1], axes)
    for outer, stride, size in zip([elements, *inner], inner, box.sizes, strict=False):
        start = offset % outer // stride
        if outer % stride or start + size > outer // stride:
            return None
        box.shape.append(outer // stride)
        box.starts.append(start)
    return box


def read(whole: Array, view: View, offset: int | Array | np.ndarray) -> Array:
    in_memory = whole.transpose(view.order)
    box = _as_box(whole.size, view, offset)
    if box is None:
        return in_memory.reshape(-1).at[view.positions(offset)].get(mode="promise_in_bounds")
    if math.prod(box.sizes) < whole.size:
        in_memory = lax.slice(in_memory.reshape(box.shape), box.starts, np.add(box.starts, box.sizes).tolist())
    shape = [size if axis in box.axes else 1 for axis, size in enumerate(view.shape)]
    if box.axes != sorted(box.axes):
        in_memory = in_memory.reshape(box.sizes[:-1]).transpose(np.argsort(box.axes))
    return jnp.broadcast_to(in_memory.reshape(shape), view.shape)


def write(whole: Array, part: Array, view: View, offset: int | Array | np.ndarray) -> Array:
    """Return the storage's value with `part` in the view's place. No two of its elements may share a position."""
    in_memory = whole.transpose(view.order)
    box = _as_box(whole.size, view, offset)
    if box is None or math.prod(box.sizes) != part.size:
        written = in_memory.reshape(-1).at[view.positions(offset)].set(part, unique_indices=True)
    else:
        in_order = part.transpose(*box.axes, *(axis for axis in range(part.ndim) if axis not in box.axes))
        written = lax.dynamic_update_slice(in_memory.reshape(box.shape), in_order.reshape(box.sizes), box.starts)
    return written.reshape(in_memory.shape).transpose(np.argsort(view.order))
