"""Any torch code as a JAX function in fp64.

`record` runs the code once on real tensors, and writes down each ATen op. Torch's own decompositions reduce those to
the ops in `table/`. Views and writes in place become reads and writes of whole values. `as_jax` then gives a
function that runs the recording, with each Python loop as a scan.

A recording is of one input. Whatever the code took into Python, as by `.item()` or an `if`, is a constant in it.
"""

from .lowering import as_jax
from .nodes import Untranslatable
from .numbers import run_with_numbers, without_numbers
from .recording import Recording, Steps, record

__all__ = ["Recording", "Steps", "Untranslatable", "as_jax", "record", "run_with_numbers", "without_numbers"]
