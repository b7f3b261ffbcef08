"""Convolutions and pooling."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .entries import translates
from .reductions import extreme

Sizes = Sequence[int]


def _for_each_axis(sizes: Sizes | int, axes: int) -> list[int]:
    return np.broadcast_to(sizes, axes).tolist()


@translates("convolution")
def _convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Array:
    axes = weight.ndim - 2
    stride, padding, dilation, more = (
        _for_each_axis(each, axes) for each in (stride, padding, dilation, output_padding)
    )
    if transposed:  # It is a convolution of the spread-out input with the mirrored filter.
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(by_group.reshape(-1, *by_group.shape[2:]), range(2, weight.ndim))
        edges = [(size - 1) * step - cut for size, step, cut in zip(weight.shape[2:], dilation, padding, strict=True)]
        pads = [(edge, edge + extra) for edge, extra in zip(edges, more, strict=True)]
        y = lax.conv_general_dilated(x, weight, [1] * axes, pads, stride, dilation, feature_group_count=groups)
    else:
        pads = [(each, each) for each in padding]
        y = lax.conv_general_dilated(x, weight, stride, pads, None, dilation, feature_group_count=groups)
    return y if bias is None else y + bias.reshape(-1, *[1] * axes)


class _Windows(NamedTuple):
    """The windows of a pooling, along the last axes."""

    sizes: list[int]
    strides: list[int]
    pads: list[int]
    dilations: list[int]
    rounds_up: bool

    @classmethod
    def of(cls, axes: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool) -> "_Windows":
        sizes, strides, pads, dilations = (_for_each_axis(x, axes) for x in (size, stride or size, padding, dilation))
        return cls(sizes, strides, pads, dilations, ceil_mode)

    def stacked(self, x: Array, padding: float, overhang: float) -> Array:
        """Return each window's elements along a new first axis. With `ceil_mode`, a window may overhang the padding."""
        counts, first = [], x.ndim - len(self.sizes)
        for length, size, stride, pad, dilation in zip(x.shape[first:], *self[:4], strict=True):
            room = length + 2 * pad - (size - 1) * dilation - 1
            count = min(math.ceil(room / stride), (length + pad - 1) // stride) if self.rounds_up else room // stride
            counts.append(count + 1)
        x = jnp.pad(x, [(0, 0)] * first + [(pad, pad) for pad in self.pads], constant_values=padding)
        x = jnp.pad(x, [(0, 0)] * first + [(0, stride) for stride in self.strides], constant_values=overhang)
        parts = []
        for corner in itertools.product(*map(range, self.sizes)):
            starts = np.multiply(corner, self.dilations)
            stops = starts + (np.array(counts) - 1) * self.strides + 1
            parts.append(lax.slice(x, [0] * first + [*starts], [*x.shape[:first], *stops], [1] * first + self.strides))
        return jnp.stack(parts)


def _max_pool(
    axes: int,
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Array]:
    windows = _Windows.of(axes, size, stride, padding, dilation, ceil_mode).stacked(x, -math.inf, -math.inf)
    return (extreme(True, windows, 0)[0][0],)


def _average_pool(
    axes: int,
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    windows = _Windows.of(axes, size, stride, padding, (1,), ceil_mode)
    counts = windows.stacked(jnp.ones(x.shape[-axes:], int), int(count_include_pad), 0).sum(0)
    return windows.stacked(x, 0, 0).sum(0) / (divisor_override or counts)


for _axes in (2, 3):
    translates(f"max_pool{_axes}d_with_indices", results=1)(functools.partial(_max_pool, _axes))
    translates(f"avg_pool{_axes}d")(functools.partial(_average_pool, _axes))


@translates("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_average_pool(x: Array, output_size: Sizes) -> Array:
    for axis, count in enumerate(output_size, x.ndim - len(output_size)):
        length = x.shape[axis]
        spans = [(i * length // count, math.ceil((i + 1) * length / count)) for i in range(count)]
        x = jnp.stack([lax.slice_in_dim(x, start, stop, axis=axis).mean(axis) for start, stop in spans], axis)
    return x
