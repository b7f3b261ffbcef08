"""A primitive that says which dtype torch holds a value in, and leaves the value in fp64.

A cast of JAX's own would also round each constant that the value then meets.
"""

import torch
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

HELD_IN = core.Primitive("held_in")
HELD_IN.def_impl(lambda x, **params: x)
HELD_IN.def_abstract_eval(lambda x, **params: x)
mlir.register_lowering(HELD_IN, lambda context, x, **params: [x])
batching.defvectorized(HELD_IN)
ad.deflinear2(HELD_IN, lambda cotangent, x, after, before, rounds_to: [held_in(cotangent, before, after, rounds_to)])


def held_in(x: Array, after: torch.dtype, before: torch.dtype, rounds_to: torch.dtype | None = None) -> Array:
    """Say that eager code holds x in `after` from here on. Even a fused kernel may round it to `rounds_to`."""
    return HELD_IN.bind(x, after=after, before=before, rounds_to=rounds_to)
