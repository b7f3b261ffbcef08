"""Running a reference jitted and in fp64."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

P = ParamSpec("P")
R = TypeVar("R")
_STATIC = ("cu_seqlens", "output_dtype")


def wide(x: ArrayLike) -> Array:
    """Convert x to fp64. Use it with x64 on."""
    return jnp.asarray(x, jnp.float64)


def jit64(function: Callable[P, R]) -> Callable[P, R]:
    """Jit a function with x64 on. Flags, numbers and `cu_seqlens` are static, since they decide shapes."""
    signature = inspect.signature(function)
    positional = list(signature.parameters)

    @functools.partial(jax.jit, static_argnums=0)
    def jitted(static: tuple[tuple[str, Hashable], ...], traced: dict[str, object]) -> R:
        return function(**dict(static), **traced)  # type: ignore[call-arg, arg-type]

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        named = dict(zip(positional, args, strict=False)) | kwargs
        signature.bind(*args, **kwargs)  # A wrong call gets Python's own error.
        if named.get("cu_seqlens") is not None:
            named["cu_seqlens"] = tuple(np.asarray(named["cu_seqlens"]).tolist())
        static = {name: x for name, x in named.items() if name in _STATIC or isinstance(x, bool | int | float)}
        traced = {name: x for name, x in named.items() if name not in static}
        with jax.enable_x64(True):
            return jitted(tuple(static.items()), traced)

    return call
