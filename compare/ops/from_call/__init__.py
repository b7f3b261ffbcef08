"""Ops that nobody has declared. All that they need is read off one call of a kernel and its reference."""

from .declaring import op_from_call
from .problem_file import op_from_problem_file

__all__ = ["op_from_call", "op_from_problem_file"]
