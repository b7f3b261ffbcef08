"""The step for DTensor parameters.

All state is cut evenly among the ranks. For a step, each parameter has one owner, which gathers it, runs the same
kernels with the same draws as a single process would, and hands the pieces back.
"""

from .agreement import agreeing, anywhere
from .placing import check_parameter, check_placed, placed
from .step import step_sharded

__all__ = ["agreeing", "anywhere", "check_parameter", "check_placed", "placed", "step_sharded"]
