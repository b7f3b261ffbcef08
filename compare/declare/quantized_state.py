"""Declaring that an optimizer stores its state in 8 or 4 bits."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from ..errors import BadInput

Levels = Literal["dynamic", "linear", "float"]


@dataclass(frozen=True)
class QuantizedState:
    """How an optimizer stores the large tensors of its state: in blocks, each scaled by its largest magnitude.

    Args:
        bits: 8 or 4.
        levels: The values that an element can take. "dynamic" is the map of bitsandbytes and torchao, "linear" is a
            signed integer, and "float" is e4m3 in 8 bits or e2m1 in 4.
        block: How many consecutive elements share a scale.
        min_size: A tensor with fewer elements is not quantised, and gets no wider budget.
        min_scale: The floor on a block's scale, if there is one. torchao's is 1e-12.

    Example:
        >>> state = compare.QuantizedState(4, block=128)
    """

    bits: int
    _: KW_ONLY
    levels: Levels = "dynamic"
    block: int = 256
    min_size: int = 4096
    min_scale: float = 0.0

    def __post_init__(self) -> None:
        if self.bits not in (8, 4):
            raise BadInput(f"QuantizedState: expected `bits` to be 8 or 4, got {self.bits!r}")
        if self.levels not in get_args(Levels):
            raise BadInput(f"QuantizedState: expected `levels` to be one of {get_args(Levels)}, got {self.levels!r}")
        for name, size in (("block", self.block), ("min_size", self.min_size)):
            if type(size) is not int or size < 1:
                raise BadInput(f"QuantizedState: expected `{name}` to be a whole number above 0, got {size!r}")
        if not (isinstance(self.min_scale, int | float) and 0 <= self.min_scale < math.inf):
            raise BadInput(f"QuantizedState: expected `min_scale` to be a number from 0 up, got {self.min_scale!r}")
