"""What each of JAX's primitives is, as far as rounding goes."""

import enum
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core
from jax.typing import DTypeLike


class Rule(enum.Enum):
    MOVE = enum.auto()  # moves and selections: no rounding
    KINK = enum.auto()  # no rounding either, but at a tie its derivative may be that of either side
    CAST = enum.auto()
    ARITHMETIC = enum.auto()  # rounds its result
    FUNCTION = enum.auto()  # and its argument, as exp2(x log2 e) does
    MATMUL = enum.auto()
    SUM = enum.auto()
    RUNNING_SUM = enum.auto()
    SOLVE = enum.auto()  # a chain of matmuls, with the backward error of one
    THRESHOLD = enum.auto()  # a choice between two sides
    RANKING = enum.auto()  # a choice among many
    CALL = enum.auto()  # `graph.py` inlines it.
    COND = enum.auto()
    LOOP = enum.auto()
    UNKNOWN = enum.auto()


_NAMES = {
    Rule.MOVE: """
        broadcast_in_dim broadcast_to complex concatenate conj copy cummax cummin device_put dynamic_slice
        dynamic_update_slice empty empty2 gather imag iota layout_constraint name neg optimization_barrier pad real
        reduce_window_max reduce_window_min reshape reshard rev scatter scatter-max scatter-min select_n
        sharding_constraint slice split squeeze stack stage stop_gradient tie tile transpose unstack zeros_like
        bitcast_convert_type debug_callback debug_print is_finite
    """,
    Rule.KINK: "abs clamp max min reduce_max reduce_min",
    Rule.CAST: "convert_element_type held_in reduce_precision",
    Rule.ARITHMETIC: """
        add add_any cbrt div fma fmuladd integer_pow mul nextafter one_minus_square polynomial rsqrt scatter-mul sqrt
        square sub
    """,
    Rule.FUNCTION: """
        acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cos cosh cospi digamma
        erf erf_inv erfc exp exp2 exp2m1 expm1 igamma igamma_grad_a igammac lgamma log log1p log2 log2p1 logistic
        polygamma pow regularized_incomplete_beta sin sinh sinpi tan tanh tanpi zeta
    """,
    Rule.MATMUL: "conv_general_dilated dot_general ragged_dot_general",
    Rule.SUM: "cumlogsumexp cumprod fft reduce_prod reduce_sum reduce_window_sum scatter-add scatter-sub",
    Rule.RUNNING_SUM: "cumsum",
    Rule.SOLVE: """
        cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
        symmetric_product triangular_solve tridiagonal tridiagonal_solve
    """,
    Rule.THRESHOLD: "ceil eq eq_to floor ge gt le le_to lt lt_to ne rem round sign",
    Rule.RANKING: "approx_top_k argmax argmin select_and_gather_add select_and_scatter_add sort top_k",
    Rule.CALL: """
        call checkpoint closed_call composite custom_jvp_call custom_linear_solve custom_vjp_call custom_vmap_call
        eval_jaxpr jit pjit remat2 remat_opt xla_metadata_call
    """,
    Rule.COND: "cond",
    Rule.LOOP: "scan while",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}


def is_float(x: object) -> bool:
    """Whether an array or an abstract value holds floats. Complex numbers count, as two floats each."""
    return hasattr(x, "dtype") and _is_inexact(x.dtype)


@functools.cache
def _is_inexact(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def rule_of(eqn: core.JaxprEqn) -> Rule:
    name, operands, results = eqn.primitive.name, [x.aval for x in eqn.invars], [x.aval for x in eqn.outvars]
    rule = _RULES.get(name, Rule.UNKNOWN)
    if rule in (Rule.CALL, Rule.COND, Rule.LOOP):
        return rule
    if not any(map(is_float, (*operands, *results))):
        return Rule.MOVE  # Integers are exact.
    if rule is Rule.CAST and is_float(operands[0]):
        # Rounding to an integer or to fp8 is quantization, which is part of the maths.
        quantizes = not is_float(results[0]) or results[0].dtype.itemsize == 1  # type: ignore[attr-defined]
        return Rule.THRESHOLD if quantizes else rule
    if rule is Rule.MATMUL and terms_of(name, eqn.params, operands) == 1:
        return Rule.ARITHMETIC
    return rule


def terms_of(name: str, params: Mapping[str, Any], operands: Sequence[Any]) -> int:
    """The length of the longest sum in the primitive of that name. Only the operands' shapes are read."""
    first = operands[0].shape
    if name in ("dot_general", "ragged_dot_general"):
        numbers = params.get("dimension_numbers") or params["ragged_dot_dimension_numbers"].dot_dimension_numbers
        return math.prod(first[axis] for axis in numbers[0][0])
    if name == "conv_general_dilated":
        return math.prod(operands[1].shape[axis] for axis in params["dimension_numbers"].rhs_spec[1:])
    if "window_dimensions" in params or "fft_lengths" in params:
        return math.prod(params.get("window_dimensions") or params["fft_lengths"])
    if "axes" in params or "axis" in params:
        return math.prod(first[axis] for axis in params.get("axes", [params.get("axis")]))
    return max(first[-2:], default=1)
