"""The table itself, and what its parts share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from ..nodes import Node, widest

Function = TypeVar("Function", bound=Callable[..., Any])


class Entry(NamedTuple):
    """How to run one op in JAX."""

    name: str  # the op's, with its overload if the others differ
    in_jax: Callable[..., Any]  # It takes the op's arguments.
    promotes: bool = False  # It is elementwise, so its integer operands first get the dtype that it computes in.
    sees_node: bool = False  # `in_jax` takes the step as its first argument, for its shape and dtype.
    results: int = 2  # Any further results are integers that torch computes, such as a solver's status.
    in_torch: Callable[..., Any] | None = None  # for an op that lacks fp64, or breaks ties in another way than JAX


ENTRIES: dict[str, Entry] = {}


def translates(*names: str, **fields: Any) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        ENTRIES.update({name: Entry(name, function, **fields) for name in names})
        return function

    return enter


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def as_held(x: Array, node: Node) -> Array:
    """Return x in the dtype that the truth has for this step."""
    assert node.dtype is not None
    dtype = jax_dtype(widest(node.dtype))
    return x if isinstance(x, Array) and x.dtype == dtype and not x.weak_type else jnp.asarray(x, dtype)
