"""Saying where in a tensor something is."""

from collections.abc import Sequence

from torch import Tensor

from ...result import fold

_PLACES = ("expert", "sequence", "batch", "head", "token")


def places(bad: Tensor, axes: Sequence[str] | None) -> str:
    """Where a mask is true, such as "experts 17-24" or "head 3, tokens 5-9"."""
    parts = []
    for axis in _PLACES:
        if axes and axis in axes and len(axes) == bad.ndim and (axis != "batch" or len(bad) > 1):
            found = bad.movedim(axes.index(axis), 0).reshape(bad.shape[axes.index(axis)], -1).any(1).nonzero().flatten()
            runs = fold(found.tolist()).split(", ")
            more = f", ... ({len(found):,} in all)" if len(runs) > 24 else ""
            parts.append(f"{axis}{'s' * (len(found) > 1 and axis != 'batch')} {', '.join(runs[:24])}{more}")
    return "; ".join(parts) or f"first at index {bad.nonzero()[0].tolist()}"
