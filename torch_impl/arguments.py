"""Argument checks whose errors name the argument, what came and what was expected."""

import math
import types
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from .buffers import Array, Buffer
from .no_backward import refuse_tangents

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)
_MOST_CANDIDATES = 100_000  # that numpy tries before two interleaved tensors count as overlapping


def expect(
    name: str,
    x: object,
    axes: Sequence[str],
    sizes: dict[str, int],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None,
) -> None:
    """Check one tensor. An axis in `sizes` must have that size; the others are added to `sizes`."""
    if not isinstance(x, (torch.Tensor, Buffer)):
        raise TypeError(f"{name}: expected a tensor [{', '.join(axes)}], got {type(x).__name__}")
    if x.ndim != len(axes) or any(axis in sizes and sizes[axis] != n for axis, n in zip(axes, x.shape, strict=True)):
        wanted = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in axes)
        raise ValueError(f"{name}: expected shape [{wanted}], got {list(x.shape)}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name}: expected dtype {' or '.join(map(str, dict.fromkeys(dtypes)))}, got {x.dtype}")
    if device is not None and x.device != device:
        raise ValueError(f"{name}: expected device {device}, like the first argument, got {x.device}")
    sizes.update(zip(axes, x.shape, strict=True))


def autocast(x: torch.Tensor) -> torch.Tensor:
    """A matmul operand as autocast would pass it on."""
    if isinstance(x, torch.Tensor) and x.dtype in FLOATS and x.device.type in ("cpu", "cuda"):
        if torch.is_autocast_enabled(x.device.type):
            return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def finite_number(name: str, x: object) -> float:
    """Return a scalar argument as a float within fp32's range.

    A kernel takes a scalar as a constant. So a tensor is read only where that loses nothing: not if a derivative is
    wanted of it, and not inside a compiled graph.
    """
    if isinstance(x, torch.Tensor):
        if x.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(f"{name}: it gets no gradient, but is a tensor that requires one. Pass a float.")
        refuse_tangents(name, (x,))
        if torch.compiler.is_compiling():
            raise TypeError(f"{name}: expected a float in a compiled graph, got a tensor")
        x = x.detach()
    try:
        number = math.nan if isinstance(x, str | bytes) else float(x)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError, OverflowError):
        number = math.nan
    if not -1e38 < number < 1e38:
        raise ValueError(f"{name}: expected a finite number, got {x!r}")
    return number


def span_bytes(x: torch.Tensor) -> int:
    """Return the bytes from a tensor's first element to the end of its last."""
    if x.is_contiguous():
        return x.nbytes
    return (1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))) * x.itemsize


def _addresses(x: torch.Tensor) -> np.ndarray:
    """Return an array that lies where x does. It must never be read, since x may be on a GPU."""
    strides = tuple(stride * x.itemsize for stride in x.stride())
    layout = {"data": (x.data_ptr(), True), "shape": tuple(x.shape), "strides": strides, "typestr": f"|V{x.itemsize}"}
    return np.asarray(types.SimpleNamespace(__array_interface__=layout))


def first_overlap(x: torch.Tensor, others: Sequence[torch.Tensor | None]) -> int | None:
    """Return the index of the first of `others` that shares a byte with x, or None if none does.

    Views that only interleave, such as the parts of one fused projection, share none. The tensors must be real ones,
    so under torch.compile this belongs inside the op.
    """
    start = x.data_ptr()
    end = start + span_bytes(x)
    for i, other in enumerate(others):
        if other is None or (address := other.data_ptr()) >= end or address + span_bytes(other) <= start:
            continue
        if other.device != x.device or not (x.numel() and other.numel()):
            continue
        try:
            if np.shares_memory(_addresses(x), _addresses(other), _MOST_CANDIDATES):  # type: ignore[arg-type, call-arg, unused-ignore]
                return i
        except np.exceptions.TooHardError:
            return i
    return None


def refuse_overlap(name: str, written: torch.Tensor, others: Mapping[str, torch.Tensor | None]) -> None:
    """Raise if a tensor that is written in place shares memory with one of `others`."""
    index = first_overlap(written, list(others.values()))
    if index is not None:
        raise ValueError(f"{name}: it is written in place, so it must not share memory with {list(others)[index]}")


def refuse_self_overlap(name: str, written: Array) -> None:
    """Raise unless each axis of a tensor that is written in place steps over all the axes of smaller stride."""
    if not written.numel():
        return
    reach = 1
    for stride, size in sorted(zip(written.stride(), written.shape, strict=True)):
        if size > 1 and stride < reach:
            raise ValueError(
                f"{name}: it is written in place, so expected memory of its own for each element, got an expanded or "
                f"overlapping tensor of shape {list(written.shape)} with strides {list(written.stride())}"
            )
        reach += (size - 1) * stride
