"""How much error rounding explains on one input, and whether a kernel stays within it."""

from .tiles import Tiling
from .verdict import CHANCE, TILE_FLOOR, TILE_LIMIT, WHOLE_LIMIT, Budget, Verdict

__all__ = ["CHANCE", "TILE_FLOOR", "TILE_LIMIT", "WHOLE_LIMIT", "Budget", "Tiling", "Verdict"]
