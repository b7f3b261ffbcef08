"""Saying where in a tensor something is."""

from collections.abc import Sequence

from torch import Tensor

from ...result import fold

_NAMED_AXES = ("expert", "sequence", "batch", "head", "token")
_MOST_RANGES = 24


def places(mask: Tensor, axes: Sequence[str] | None) -> str:
    """Say where a mask is true, as in "experts 17-24" or "head 3; tokens 5-9"."""
    parts = []
    if axes and len(axes) == mask.ndim:
        for axis in _NAMED_AXES:
            if axis in axes and (axis != "batch" or len(mask) > 1):
                parts.append(_along(mask, axes.index(axis), axis))
    return "; ".join(parts) or f"first at index {mask.nonzero()[0].tolist()}"


def count_and_places(name: str, mask: Tensor, axes: Sequence[str] | None) -> str:
    """Describe the values of a tensor that are not finite, from a mask of them."""
    return f"{name} has {int(mask.count_nonzero()):,} NaN or infinite value(s) ({places(mask, axes)})"


def _along(mask: Tensor, dim: int, axis: str) -> str:
    indices = mask.movedim(dim, 0).reshape(mask.shape[dim], -1).any(1).nonzero().flatten().tolist()
    ranges = fold(indices).split(", ")
    if len(ranges) > _MOST_RANGES:
        ranges = [*ranges[:_MOST_RANGES], f"... ({len(indices):,} in all)"]
    noun = f"{axis}s" if len(indices) > 1 and axis != "batch" else axis
    return f"{noun} {', '.join(ranges)}"
