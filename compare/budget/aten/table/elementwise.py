"""Ops on each element by itself."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from .entries import translates

Operand = Array | float
_OF_NUMPY = """
    abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh exp exp2 expm1 floor log log10 log1p log2
    logaddexp maximum minimum nextafter reciprocal sign sin sinh sqrt tan tanh trunc where bitwise_not
"""
_OTHERS: dict[str, Callable[..., Any]] = {
    "conj_physical": jnp.conj,
    "digamma": special.digamma,
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "lgamma": special.gammaln,
    "floor_divide": jnp.floor_divide,
    "fmod": jnp.fmod,
    "remainder": jnp.remainder,
    "rsqrt": lax.rsqrt,
    "sigmoid": jax.nn.sigmoid,
    "complex": lax.complex,
    "polar": lambda size, angle: lax.complex(size * jnp.cos(angle), size * jnp.sin(angle)),
    "relu": lambda x: jnp.where(x <= 0, 0, x),
    "round": lambda x, decimals=0: jnp.round(x, decimals),
    "clamp": lambda x, min=None, max=None: jnp.clip(x, min, max),
    "clamp_min": jnp.maximum,
    "clamp_max": jnp.minimum,
    **{name: getattr(operator, name) for name in ("neg", "mul", "eq", "ne", "lt", "le", "gt", "ge")},
}
for _name, _function in ({name: getattr(jnp, name) for name in _OF_NUMPY.split()} | _OTHERS).items():
    translates(_name, promotes=True)(_function)
for _name in ("isinf", "isnan", "signbit", "logical_and", "logical_not", "logical_or", "logical_xor"):
    translates(_name)(getattr(jnp, _name))
translates("frexp")(jnp.frexp)


def _on_bits(function: Callable[..., Array]) -> Callable[[Any, Any], Array]:
    """A Python integer wraps around to the tensor's dtype, as 0xF0 does for int8."""

    def run(*operands: Any) -> Array:
        dtype = next(x.dtype for x in operands if isinstance(x, Array))
        return function(*(x if isinstance(x, Array) else np.array(x).astype(dtype) for x in operands))

    return run


translates("bitwise_and", promotes=True)(_on_bits(jnp.bitwise_and))
translates("bitwise_or", promotes=True)(_on_bits(jnp.bitwise_or))
translates("bitwise_xor", promotes=True)(_on_bits(jnp.bitwise_xor))
translates("bitwise_left_shift", "__lshift__", promotes=True)(_on_bits(jnp.left_shift))
translates("bitwise_right_shift", "__rshift__", promotes=True)(_on_bits(jnp.right_shift))


def scaled(x: Operand, factor: float) -> Operand:
    """A product with 1 would count as a step that rounds."""
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


translates("add", promotes=True)(lambda x, y, alpha=1: x + scaled(y, alpha))
translates("sub", promotes=True)(lambda x, y, alpha=1: x - scaled(y, alpha))
translates("rsub", promotes=True)(lambda x, y, alpha=1: y - scaled(x, alpha))


@translates("div", "div.Tensor_mode", promotes=True)
def _divide(x: Array, y: Operand, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return x / y
    if rounding_mode == "floor":
        return jnp.floor_divide(x, y)
    return (
        jnp.trunc(x / y)
        if jnp.issubdtype(x.dtype, jnp.floating)
        else lax.div(*jnp.broadcast_arrays(x, jnp.asarray(y, x.dtype)))
    )


@translates("pow", promotes=True)
def _power(x: Operand, exponent: Operand) -> Array:
    if isinstance(exponent, int | float) and float(exponent).is_integer() and abs(exponent) <= 64:
        return lax.integer_pow(x, int(exponent))
    return jnp.power(x, exponent)


# torch's decompositions of the next two have the right values, but not the right derivatives at 0 or far from it.
@translates("softplus")
def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    inner = scaled(x, beta)
    return jnp.where(inner > threshold, x, scaled(jax.nn.softplus(inner), 1 / beta))


@translates("log_sigmoid_forward", results=1)
def _log_sigmoid(x: Array) -> tuple[Array]:
    return (jax.nn.log_sigmoid(x),)
