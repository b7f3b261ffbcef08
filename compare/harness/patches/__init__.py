"""Every patch that the judge applies to Triton's private parts. Each is a context manager with a self-test.

Importing this imports triton, so choose the device first.
"""

from .autotuner import autotuners_take
from .bounds import OutOfBounds, checked_accesses
from .calls import intercepting
from .idioms import gpu_idioms
from .needs_gpu import needs_a_gpu

__all__ = ["OutOfBounds", "autotuners_take", "checked_accesses", "gpu_idioms", "intercepting", "needs_a_gpu"]
