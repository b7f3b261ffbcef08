"""What is checked: an op, its cases, and how their inputs are drawn."""

from .base_op import BaseOp
from .case import EXTRA_CHECKS, Case, Inputs, Kernel
from .draw import Draw
from .function_op import Op
from .hooks import Benchmark, Carry, Findings, Groups, Peer, Replay, Stages
from .optimizer import TrainingPlan
from .optimizer_op import OptimizerOp, optimizer_op
from .quantized_state import QuantizedState
from .randomness import Normal, Randomness, Uniform
from .sharding import Sharding
from .space import Space, edges

__all__ = [
    "EXTRA_CHECKS",
    "BaseOp",
    "Benchmark",
    "Carry",
    "Case",
    "Draw",
    "Findings",
    "Groups",
    "Inputs",
    "Kernel",
    "Normal",
    "Op",
    "OptimizerOp",
    "Peer",
    "QuantizedState",
    "Randomness",
    "Replay",
    "Sharding",
    "Space",
    "Stages",
    "TrainingPlan",
    "Uniform",
    "edges",
    "optimizer_op",
]
