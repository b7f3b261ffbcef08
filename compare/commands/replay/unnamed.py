"""Tensors that a dump holds under a name that says nothing, such as `actual`. Their shape may be that of a result."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence

from torch import Tensor

from ...declare.slots import Slot
from ...dumps.op_dump import OpDump


def unnamed_results(dump: OpDump, slots: Mapping[str, Slot]) -> dict[str, dict[str, Tensor]]:
    """Find the unused tensors that have the shape of one of these results.

    Returns:
        By each such tensor's path, the labels of the results that it may be, each with the tensor in that layout.
    """
    found: dict[str, dict[str, Tensor]] = {}
    for path, x in dump.unnamed.items():
        for label, slot in slots.items():
            if x.numel() != math.prod(slot.shape) or not (x.is_floating_point() or slot.exact):
                continue
            laid_out = dump.lay_out(label, x)
            if _same_but_for_joined_axes(laid_out.shape, slot.shape):
                found.setdefault(path, {})[label] = laid_out.reshape(slot.shape)
    return found


def _same_but_for_joined_axes(first: Sequence[int], second: Sequence[int]) -> bool:
    """Tell whether one shape is the other with some neighbouring axes joined, as [B*T,H,V] is [B,T,H,V]."""
    one, other = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (first, second))
    return one <= other or other <= one
