"""Python's `not`, `and`, `or`, `min` and `max` on tiles.

Triton's compiler applies them to each element. Its interpreter takes any tile for True, and so computes wrongly.
"""

import functools
from collections.abc import Callable

import triton.language as tl


def _is_tile(x: object) -> bool:
    return isinstance(x, tl.tensor) and x.type.is_block()


def logical_not(x: tl.tensor) -> tl.tensor | bool:
    return x.__not__() if _is_tile(x) else not x


def _joined(method: str, stops_at: bool, *operands: Callable[[], tl.tensor]) -> tl.tensor:
    """Evaluate the operands in turn, until one that is no tile has the truth `stops_at`."""
    tiles = []
    for operand in operands:
        if _is_tile(value := operand()):
            tiles.append(value)
        elif bool(value) is stops_at:
            return value
    return functools.reduce(lambda left, right: getattr(left, method)(right), tiles) if tiles else value


logical_and = functools.partial(_joined, "logical_and", False)
logical_or = functools.partial(_joined, "logical_or", True)


def smallest(*values: tl.tensor) -> tl.tensor:
    return functools.reduce(tl.minimum, values) if any(map(_is_tile, values)) else min(*values)


def largest(*values: tl.tensor) -> tl.tensor:
    return functools.reduce(tl.maximum, values) if any(map(_is_tile, values)) else max(*values)
