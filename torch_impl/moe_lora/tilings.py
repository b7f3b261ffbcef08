"""The launch configs, which were timed on an H100.

Persistent programs, two programs to a multiprocessor and bulk copies of the rows were no faster on the whole.
"""

from typing import NamedTuple

from ..launch import pick


class Tiling(NamedTuple):
    rows: int
    columns: int  # of all the base products in a program together
    warps: int
    busy: bool  # Then weights come by bulk copy, and x A^T has a pass of its own: in the loop it would cost more.
    parts: int  # The input's gradient is made for so many ranges of its columns in turn, to save memory.
    activation_rows: int


# For few rows per expert, where only the weights' traffic counts, and for many, where the tensor cores do.
TILINGS = (Tiling(64, 128, 4, False, 1, 16), Tiling(128, 256, 8, True, 2, 32))


def tiling_for(pairs: int, experts: int, fp32: bool) -> Tiling:
    tiling = pick(TILINGS, int(pairs > 64 * experts))
    # Three tf32 products keep two parts of each operand in registers.
    return tiling._replace(rows=64, columns=64, warps=4) if fp32 else tiling
