"""What is checked: an op, its cases, and how their inputs are drawn."""

from .base_op import BaseOp
from .case import EXTRA_CHECKS, Case, Inputs, Kernel
from .draw import Draw
from .function_op import Op
from .hooks import Benchmark, Carry, Findings, Groups, Peer, Replay, Stages
from .optimizer import Course, Stepper
from .optimizer_op import OptimizerOp
from .sharding import Sharding
from .space import Space, edges

__all__ = [
    "EXTRA_CHECKS",
    "BaseOp",
    "Benchmark",
    "Carry",
    "Case",
    "Course",
    "Draw",
    "Findings",
    "Groups",
    "Inputs",
    "Kernel",
    "Op",
    "OptimizerOp",
    "Peer",
    "Replay",
    "Sharding",
    "Space",
    "Stages",
    "Stepper",
    "edges",
]
