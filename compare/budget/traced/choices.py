"""Primitives whose result jumps: thresholds and rankings. One lane makes the choice, and all follow it."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from ..noise import rounding_bound
from .graph import Equation
from .rules import is_float
from .steps import as_declared, bind, exactly, wide, without_blur

Apply = Callable[[Sequence[Array]], list[Array]]  # from some operands to their results under the choice
_ROUNDINGS = ("ceil", "convert_element_type", "floor", "round", "sign")


def reads_bits(eqn: Equation) -> bool:
    """Whether it takes the bits of floats for integers."""
    return eqn.name == "bitcast_convert_type" and is_float(eqn.inputs[0].aval) and not is_float(eqn.outputs[0].aval)


def follow(eqn: Equation, order: Array) -> Apply:
    """As `choose`, for a ranking whose choice is given. `order` has the scores' positions, first place first."""
    params = eqn.params
    if eqn.name == "sort":
        return lambda x: [jnp.take_along_axis(wide(each), order, params["dimension"]) for each in x]
    ids = order.astype(eqn.outputs[-1].aval.dtype)
    if eqn.name == "top_k":
        axis = params.get("axis", -1)
        best = lax.slice_in_dim(ids, 0, params["k"], axis=axis % ids.ndim)
        return lambda x: [jnp.take_along_axis(wide(x[0]), best, axis), best]
    return lambda x: [lax.index_in_dim(ids, 0, params["axes"][0], keepdims=False)]


def _in_e2m1(x: Array) -> Array:
    """Round to fp4. XLA's own cast may go through fp16, and so round twice."""
    step = jnp.maximum(rounding_bound(x, 0.5, 1.0), 0.5)
    return (jnp.round(x / step) * step).clip(-6, 6)


def choose(eqn: Equation, deciding: Sequence[Array]) -> Apply:
    """Make the choice on the operands `deciding`. The function returned applies that choice to any lane's operands."""
    name, params, deciding = eqn.name, eqn.params, [wide(x) for x in deciding]
    if name in ("top_k", "approx_top_k"):
        axis, indices = params.get("axis", params.get("reduction_dimension", -1)), bind(eqn, *deciding)[1]
        return lambda x: [jnp.take_along_axis(wide(x[0]), indices, axis), indices]
    if name == "sort":
        axis, keys = params["dimension"], deciding[: params["num_keys"]]
        order = bind(eqn, *keys, lax.broadcasted_iota(jnp.int32, keys[0].shape, axis))[-1]
        return lambda x: [jnp.take_along_axis(wide(each), order, axis) for each in x]
    if name.startswith("select_and"):  # the derivatives of max pooling: the second operand picks the places
        return lambda x: exactly(eqn, x[0], deciding[1])
    if name == "rem":
        times = jnp.round((deciding[0] - exactly(eqn, *deciding)[0]) / deciding[1])
        return lambda x: [wide(x[0]) - times * wide(x[1])]
    if name in _ROUNDINGS:
        deciding = [without_blur(x) for x in deciding]
    quantizes = name == "convert_element_type" and is_float(eqn.outputs[0].aval)
    if quantizes and eqn.outputs[0].aval.dtype == jnp.float4_e2m1fn:
        return lambda x: [_in_e2m1(deciding[0])]
    # On a GPU, XLA drops a cast to a narrower float and back unless something stands between them.
    decided = lax.optimization_barrier(as_declared(eqn, *deciding)) if quantizes else exactly(eqn, *deciding)
    decided = [wide(y) for y in decided]
    return lambda x: decided
