"""Argument checks whose errors name the argument, what came and what was expected."""

from collections.abc import Sequence

import torch

from .buffers import Buffer

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)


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
