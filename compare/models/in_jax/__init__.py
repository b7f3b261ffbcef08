"""A model in JAX: a flax NNX or equinox module, or a function with its tree of parameters."""

from .side import JaxSide
from .structure import is_jax_model

__all__ = ["JaxSide", "is_jax_model"]
