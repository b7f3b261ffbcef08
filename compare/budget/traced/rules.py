"""What each of JAX's primitives is, as far as rounding goes."""

import enum
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

Jaxpr = Any  # open or closed: JAX 0.11 made the two one class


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
    CALL = enum.auto()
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
    Rule.CAST: "convert_element_type reduce_precision",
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


def is_float(x: Any) -> bool:
    """Of an array or an abstract value. Complex numbers count, as two floats each."""
    return hasattr(x, "dtype") and _is_inexact(x.dtype)


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def rule_of(eqn: Any) -> Rule:
    rule = _RULES.get(eqn.primitive.name, Rule.UNKNOWN)
    if rule in (Rule.CALL, Rule.COND, Rule.LOOP):
        return rule
    if not any(is_float(v.aval) for v in (*eqn.invars, *eqn.outvars)):
        return Rule.MOVE  # Integers are exact.
    if rule is Rule.CAST and is_float(eqn.invars[0].aval):
        to = eqn.outvars[0].aval
        # Rounding to an integer or to fp8 is quantization, which is part of the maths.
        return Rule.THRESHOLD if not is_float(to) or to.dtype.itemsize == 1 else rule
    return Rule.ARITHMETIC if rule is Rule.MATMUL and terms_of(eqn) == 1 else rule


def terms_of(eqn: Any) -> int:
    """The length of a primitive's longest sum."""
    name, p, shapes = eqn.primitive.name, eqn.params, [v.aval.shape for v in eqn.invars]
    if name in ("dot_general", "ragged_dot_general"):
        numbers = p.get("dimension_numbers") or p["ragged_dot_dimension_numbers"].dot_dimension_numbers
        return math.prod(shapes[0][axis] for axis in numbers[0][0])
    if name == "conv_general_dilated":
        return math.prod(shapes[1][axis] for axis in p["dimension_numbers"].rhs_spec[1:])
    if "window_dimensions" in p or "fft_lengths" in p:
        return math.prod(p.get("window_dimensions") or p["fft_lengths"])
    if "axes" in p or "axis" in p:
        return math.prod(shapes[0][axis] for axis in p.get("axes", [p.get("axis")]))
    return max(shapes[0][-2:], default=1)


def callee(eqn: Any, operands: Sequence[Any]) -> tuple[Jaxpr, Sequence[Any]]:
    """The body of a CALL, and those of the operands that it takes."""
    p = eqn.params
    if eqn.primitive.name == "custom_linear_solve":
        n = p["const_lengths"]
        start = n.matvec + n.vecmat
        return p["jaxprs"].solve, [*operands[start : start + n.solve], *operands[sum(n) :]]
    return next(x for x in p.values() if isinstance(x, core.Jaxpr | core.ClosedJaxpr)), operands


class Loop(NamedTuple):
    """Of a scan or a while. The operands are: what only the test reads, constants, carries, and what is scanned."""

    body: Jaxpr
    test_only: int
    constants: int
    carries: int

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        a, b = self.test_only + self.constants, self.test_only + self.constants + self.carries
        return list(operands[self.test_only : a]), list(operands[a:b]), list(operands[b:])


def loop_of(eqn: Any) -> Loop:
    p = eqn.params
    if eqn.primitive.name == "while":
        return Loop(p["body_jaxpr"], p["cond_nconsts"], p["body_nconsts"], len(eqn.outvars))
    if "num_carry" in p:
        return Loop(p["jaxpr"], 0, p["num_consts"], p["num_carry"])
    constants, carries, _ = p["ft_in"].update(eqn.invars).unpack()  # from JAX 0.11 on
    return Loop(p["jaxpr"], 0, len(list(constants)), len(list(carries)))


def opened(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """With its constants."""
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else (jaxpr, ())


def equations(jaxpr: Jaxpr) -> Iterator[Any]:
    """All that the interpreter will meet, nested ones too."""
    for eqn in opened(jaxpr)[0].eqns:
        yield eqn
        if rule_of(eqn) is Rule.CALL:
            yield from equations(callee(eqn, eqn.invars)[0])
        elif rule_of(eqn) in (Rule.COND, Rule.LOOP):
            yield from (inner for each in core.jaxprs_in_params(eqn.params) for inner in equations(each))
