"""How a product is cut into programs. It depends on one parameter's sizes alone, so a batch changes no bit."""

import math
from typing import NamedTuple

from ..launch import MMA_SYNC, card, ceil_div, stages_that_fit
from .draws import PROBE_ROWS
from .program import Program


class Axis(NamedTuple):
    """One axis of a dense tensor that is seen as [outer, n, inner]."""

    outer: int
    n: int
    inner: int

    @property
    def rest(self) -> int:
        return self.outer * self.inner

    @property
    def place(self) -> str:
        if self.inner == 1:
            return "last"
        return "first" if self.outer == 1 else "middle"


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


_SHORT = 16  # An axis up to this size fits one side of the smallest tile.
# By the number of planes. Three planes need a second accumulator.
_LARGE_APPLY = {1: Tiles(128, 256, 64, 8, 4), 2: Tiles(128, 256, 32, 8, 4), 3: Tiles(128, 128, 32, 8, 4)}
_LARGE_SYMMETRIC = {1: Tiles(128, 128, 64, 8, 6), 2: Tiles(128, 128, 32, 8, 3), 3: Tiles(128, 128, 32, 8, 4)}
_MEDIUM = Tiles(64, 64, 32, 4, 3)
_PROBES = Tiles(PROBE_ROWS, 32, 128, 4, 4)


def _multiple(size: int) -> int:
    """Return what the compiler is told that a size is a multiple of. Short sizes all share one compiled kernel."""
    return math.gcd(size, 8) if size >= 64 else 1


def _has_wide_loads(axis: Axis) -> bool:
    return _multiple(axis.n if axis.place == "last" else axis.inner) > 1


def _is_large(axis: Axis) -> bool:
    return min(axis.n, axis.rest) >= 256 and _multiple(axis.n) > 1 and _has_wide_loads(axis)


def apply_tiles(axis: Axis, planes: int) -> Tiles:
    if axis.n <= _SHORT:
        return Tiles(256, _SHORT, _SHORT, 4, 1) if _has_wide_loads(axis) else Tiles(64, _SHORT, _SHORT, 2, 1)
    if axis.rest <= PROBE_ROWS and _multiple(axis.n) > 1:
        return _PROBES
    return _LARGE_APPLY[planes] if _is_large(axis) else _MEDIUM


def symmetric_tiles(axis: Axis, planes: int) -> Tiles:
    if axis.n <= _SHORT:
        return Tiles(_SHORT, _SHORT, 64, 1, 3) if _has_wide_loads(axis) else Tiles(_SHORT, _SHORT, 64, 4, 2)
    if not _is_large(axis):
        return _MEDIUM
    tiles = _LARGE_SYMMETRIC[planes]
    # With a short sum, two programs on a multiprocessor hide each other's start and end.
    return tiles._replace(stages=3) if planes == 1 and axis.n < 1024 else tiles


def lower_tiles(axis: Axis, planes: int) -> int:
    across = ceil_div(axis.n, symmetric_tiles(axis, planes).columns)
    return across * (across + 1) // 2


def gram_slabs(axis: Axis, planes: int) -> int:
    """Return how many programs share the sum of each tile. A long sum with few tiles would leave the GPU idle."""
    programs = 512 if axis.n <= _SHORT else 128  # Several of the smallest fit one multiprocessor.
    return min(programs // lower_tiles(axis, planes), axis.rest // max(512, 4 * axis.n))


def constants(program: Program, axis: Axis, tiles: Tiles) -> dict[str, int | str]:
    """Return the constants and launch options that both product kernels take."""
    stage_bytes = 2 * program.planes * tiles.depth * (tiles.rows + tiles.columns)
    # Triton 3.6 and 3.7 fail to compile the energies of a tile for Blackwell's own instructions.
    instructions = {} if card(program.form.device).hopper else MMA_SYNC
    return {
        **instructions,
        "WHOLE": _is_large(axis) and axis.n % 256 == 0 and axis.rest % 256 == 0,  # No tile needs a mask.
        "PLACE": axis.place,
        "N_MULTIPLE": _multiple(axis.n),
        "INNER_MULTIPLE": _multiple(axis.inner),
        "PLANES": program.planes,
        "BN": tiles.columns,
        "BK": tiles.depth,
        "num_warps": tiles.warps,
        "num_stages": stages_that_fit(program.form.device, tiles.stages, stage_bytes),
    }
