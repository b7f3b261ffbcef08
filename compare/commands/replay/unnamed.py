"""Tensors that a dump holds under a name that says nothing, such as `actual`. Their shape may be that of a result."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence

from torch import Tensor

from ...dumps.subject import Subject

Shape = Sequence[int]


def unnamed_results(subject: Subject, shapes: Mapping[str, Shape], exact: set[str]) -> dict[str, dict[str, Tensor]]:
    """Find the unused tensors that have the shape of a result.

    Args:
        shapes: the shape of each result that can be judged, by its name.
        exact: the results that are integers. An integer tensor cannot be any other result.

    Returns:
        By each such tensor's path, the results that it may be, each with the tensor in that result's layout.
    """
    found: dict[str, dict[str, Tensor]] = {}
    for path, x in subject.unnamed.items():
        for name, shape in shapes.items():
            if x.numel() != math.prod(shape) or not (x.is_floating_point() or name in exact):
                continue
            laid_out = subject.lay_out(name, x)
            if _same_but_for_joined_axes(laid_out.shape, shape):
                found.setdefault(path, {})[name] = laid_out.reshape(tuple(shape))
    return found


def _same_but_for_joined_axes(first: Shape, second: Shape) -> bool:
    """Tell whether one shape is the other with some neighbouring axes joined, as [B*T,H,V] is [B,T,H,V]."""
    one, other = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (first, second))
    return one <= other or other <= one
