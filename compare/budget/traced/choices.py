"""Primitives whose result jumps: thresholds and rankings. One lane makes the choice, and all follow it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .rules import is_float
from .steps import as_declared, bind, exactly, wide

Apply = Callable[[Sequence[Any]], list[Array]]  # from some operands to their results under the choice


def choose(eqn: Any, deciding: Sequence[Any]) -> Apply:
    name, p, deciding = eqn.primitive.name, eqn.params, [wide(x) for x in deciding]
    if name in ("top_k", "approx_top_k"):
        axis, indices = p.get("axis", p.get("reduction_dimension", -1)), bind(eqn, *deciding)[1]
        return lambda x: [jnp.take_along_axis(wide(x[0]), indices, axis), indices]
    if name == "sort":
        axis, keys = p["dimension"], deciding[: p["num_keys"]]
        order = bind(eqn, *keys, lax.broadcasted_iota(jnp.int32, keys[0].shape, axis))[-1]
        return lambda x: [jnp.take_along_axis(wide(each), order, axis) for each in x]
    if name.startswith("select_and"):  # the derivatives of max pooling: the second operand picks the places
        return lambda x: exactly(eqn, x[0], deciding[1])
    if name == "rem":
        times = jnp.round((deciding[0] - exactly(eqn, *deciding)[0]) / deciding[1])
        return lambda x: [wide(x[0]) - times * wide(x[1])]
    quantizes = name == "convert_element_type" and is_float(eqn.outvars[0].aval)
    # On a GPU, XLA drops a cast to a narrower float and back unless something stands between them.
    decided = lax.optimization_barrier(as_declared(eqn, *deciding)) if quantizes else exactly(eqn, *deciding)
    decided = [wide(y) for y in decided]
    return lambda x: decided
