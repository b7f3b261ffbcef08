"""What is checked: an op, its cases, and how their inputs are drawn. `declaration.py` describes every field of `Op`."""

from .case import EXTRA_CHECKS, Case, Inputs
from .declaration import Op
from .draw import Draw
from .hooks import Benchmark, Carry, Findings, Groups, Peer, Replay, Stages
from .optimizer import Course, Stepper
from .sharding import Sharding
from .space import Space, edges

__all__ = [
    "EXTRA_CHECKS",
    "Benchmark",
    "Carry",
    "Case",
    "Course",
    "Draw",
    "Findings",
    "Groups",
    "Inputs",
    "Op",
    "Peer",
    "Replay",
    "Sharding",
    "Space",
    "Stages",
    "Stepper",
    "edges",
]
