"""One primitive, in fp64, with the noise of its rule. Control flow and choices are the interpreter's."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from ..noise import SINGLE, SINGLE_STEP
from .facts import Facts, as_torch
from .graph import Equation
from .rounding import Level, Rounding
from .rules import Rule, is_float, terms_of

# These take one array and pick from it, so a weight that came in its own dtype can stay in it until it is used.
_PICKS = ("dynamic_slice", "gather", "reshape", "slice", "squeeze", "transpose")
_SCATTERS = ("scatter-add", "scatter-sub", "scatter-mul", "scatter-max", "scatter-min")
# Adding the same term again and again rounds the same way each time. torch's CPU sum of 50,257 equal terms, in the
# backward of a smoothed cross entropy, errs far more than a random walk. So this many equal terms add a half-ulp.
_STEPS_TO_A_BIAS = 32
_SAMPLED_PAIRS = 128
_NOISE_ON_AN_EXPONENT = 64 * SINGLE  # at most, from the few steps that make one, such as y - 1 in a derivative
_EXACT_IF_THEY_FIT = ("add", "add_any", "div", "exp2", "mul", "pow", "square", "sub")
_WORTH_A_PASS = 2**16  # elements of a result. With fewer, compiling a further pass takes longer than it saves.
_BY_LAPACK = ("cholesky", "eig", "eigh", "geqrf", "householder_product", "lu", "qr", "svd", "triangular_solve")
_DTYPE_PARAMS = ("dtype", "new_dtype", "out_dtype", "preferred_element_type")


class Site(NamedTuple):
    """An equation in its context."""

    eqn: Equation
    operands: Sequence[Facts]
    result: Facts
    in_recurrence: bool  # inside a loop that carries floats
    is_summed: bool  # Its result feeds a reduce_sum.
    ends_a_product: bool  # It is the reduce_sum that makes a matmul of a chunked product.


def _widest(dtype: DTypeLike) -> np.dtype:
    return jnp.dtype("complex128" if jnp.issubdtype(dtype, jnp.complexfloating) else "float64")


def wide(x: Array) -> Array:
    """Widen floats to fp64, also those of a constant that is still a numpy array. Leave integers as they are."""
    if not is_float(x) or (isinstance(x, Array) and x.dtype == "float64"):
        return x
    return jnp.asarray(x, _widest(x.dtype))


def platform() -> str:
    """Where the program that is being traced will run. On a machine with a GPU, that may still be the CPU."""
    device = jax.config.values["jax_default_device"] or jax.default_backend()
    name = getattr(device, "platform", device)
    return {"gpu": "cuda"}.get(name, name)


def _computed_once(x: Array) -> Array:
    """Return x itself, computed through a remainder. The halving and doubling bring infinities through it.

    XLA's CPU compiler takes a hash for cheap, so it would compute all the noise that led to x again for each element
    that x is broadcast to. It does not repeat a remainder.
    """
    return 2 * lax.rem(lax.clamp(-(2.0**1023), x / 2, 2.0**1023), jnp.inf)


def _ready_to_spread(eqn: Equation, operands: Sequence[Array]) -> list[Array]:
    size = eqn.outputs[0].aval.size
    most = size // 8 if size >= _WORTH_A_PASS and platform() == "cpu" else 0
    return [_computed_once(x) if is_float(x) and x.dtype == "float64" and 1 < x.size <= most else x for x in operands]


def _one_at_a_time(run: Callable[..., list[Array]], *arrays: Array) -> list[Array]:
    return lax.map(lambda each: run(*each), arrays)


def bind(eqn: Equation, *operands: Array, **changed: object) -> list[Array]:
    params = eqn.primitive.get_bind_params({**eqn.params, **changed})

    def run(*arrays: Array) -> list[Array]:
        out = eqn.primitive.bind(*arrays, **params)
        return list(out) if eqn.primitive.multiple_results else [out]

    if eqn.name in _BY_LAPACK and platform() == "cpu":
        # Each batched call waits for XLA's threads while it holds one, so two at once hang on two cores.
        for _ in range(operands[0].ndim - 2):
            run = functools.partial(_one_at_a_time, run)
    return run(*operands)


def as_declared(eqn: Equation, *operands: Array) -> list[Array]:
    """Run the primitive in the dtypes that the reference gave it."""
    pairs = zip(operands, eqn.inputs, strict=True)
    return bind(eqn, *(jnp.asarray(x, v.aval.dtype) if is_float(v.aval) else x for x, v in pairs))


def exactly(eqn: Equation, *operands: Array) -> list[Array]:
    """Run the primitive in fp64, whatever narrower floats the reference asks for."""
    name, params = eqn.name, eqn.params
    if name in _PICKS:
        return bind(eqn, *operands)
    if name == "bitcast_convert_type" or eqn.rule is Rule.UNKNOWN:
        return as_declared(eqn, *operands)
    if name == "reduce_precision":
        return [wide(operands[0])]
    if name == "exp2" and not jnp.iscomplexobj(x := wide(operands[0])):  # XLA's is not exact for whole numbers.
        (y,) = bind(eqn, x)
        return [jnp.where(x == jnp.round(x), lax.reduce_precision(y, 11, 23), y)]
    if name in _SCATTERS and is_float(eqn.outputs[0].aval):  # Its parameters hold a jaxpr of the narrower dtype.
        hints = {key: params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
        return [getattr(lax, name.replace("-", "_"))(*map(wide, operands), params["dimension_numbers"], **hints)]
    floats = [key for key in _DTYPE_PARAMS if params.get(key) is not None and jnp.issubdtype(params[key], jnp.inexact)]
    return bind(eqn, *map(wide, operands), **{key: _widest(params[key]) for key in floats})


def _on_floats(change: Callable[[Array], Array], values: Sequence[Array]) -> list[Array]:
    return [change(wide(x)) if is_float(x) else x for x in values]


def _operands_of_a_product(site: Site, noise: Rounding, operands: Sequence[Array], chunked: bool) -> list[Array]:
    """A recurrence is computed in chunks, which scale even an exact operand before they round it."""
    level, terms = noise.level, site.eqn.outputs[0].aval.size if site.eqn.name == "mul" else None
    return [
        (noise.term(wide(x)) if x.size == terms else noise.operand(wide(x), chunked))
        if is_float(x) and (chunked or level.held_in(facts.dtype) is not level.working)
        else x
        for x, facts in zip(operands, site.operands, strict=True)
    ]


def _fp8_operands(site: Site, noise: Rounding, operands: Sequence[Array]) -> list[Array]:
    """Round those of a matmul's operands to fp8 that are not in it already."""
    summed = site.eqn.params["dimension_numbers"][0] if site.eqn.name == "dot_general" else (None, None)
    pairs = zip(operands, site.operands, summed, strict=False)
    rounded = [x if facts.fp8 or not _is_real(x) else noise.fp8_operand(wide(x), axes) for x, facts, axes in pairs]
    return rounded + list(operands[2:])


def _is_real(x: Array) -> bool:
    return is_float(x) and not jnp.iscomplexobj(x)


def _matmul(site: Site, noise: Rounding, operands: Sequence[Array]) -> list[Array]:
    eqn, level = site.eqn, noise.level
    if level.fp8_operands:
        operands = _fp8_operands(site, noise, operands)
    (y,) = _summed(site, noise, _operands_of_a_product(site, noise, operands, site.in_recurrence), matmul=True)
    is_in_fp8 = level.fp8_operands or all(x.fp8 for x in site.operands)
    if eqn.name == "dot_general" and is_in_fp8 and (level.tensor_cores or level.fast_accum) and _is_real(y):
        a, b = (jnp.asarray(x, y.dtype) for x in operands)
        y += noise.lost_in_fp8_sums(a, b, eqn.params["dimension_numbers"]).reshape(y.shape)
    return [y]


def is_chunked_product(site: Site) -> bool:
    """An outer product that a recurrence adds up, or a product that it sums, is a matmul in its chunked form."""
    eqn = site.eqn
    if not site.in_recurrence or eqn.name not in ("mul", "dot_general"):
        return False
    outer = all(v.aval.size < eqn.outputs[0].aval.size for v in eqn.inputs)
    return (outer or site.is_summed) and all(x.dtype is not None for x in site.operands)


def _share_of_repeats(eqn: Equation, terms: Array) -> Array:
    """For each sum, how many of its terms equal the one before them. Zeros do not count. A long sum is sampled."""
    axes = eqn.params["axes"]
    longest = max(axes, key=lambda axis: terms.shape[axis])
    n = terms.shape[longest]
    before, later = (lax.slice_in_dim(terms, i, n - 1 + i, n // _SAMPLED_PAIRS | 1, longest) for i in (0, 1))
    return ((later == before) & (later != 0)).mean(axes, dtype=jnp.float64)


def _with_noisy_terms(
    site: Site, noise: Rounding, operands: list[Array], bound: float | Array, matmul: bool
) -> list[Array]:
    if not matmul:  # They have the noise of the step that made them too.
        both = (bound**2 + (SINGLE_STEP * SINGLE) ** 2) ** 0.5
        return _on_floats(lambda x: noise.relative(x, both, not site.ends_a_product), operands)
    if noise.level.working.itemsize >= 4:
        return _on_floats(lambda x: noise.relative(x, bound / 2**0.5, True), operands)
    if noise.level.narrow_sums or not site.in_recurrence:  # This counts only if no operand is rounded, so be cheap.
        i = min((i for i, x in enumerate(operands) if is_float(x)), key=lambda i: operands[i].size)
        operands[i] = noise.relative(wide(operands[i]), bound, True)
    return operands


def _summed(site: Site, noise: Rounding, operands: Sequence[Array], matmul: bool) -> list[Array]:
    """Partial sums are as large as the result or as the terms' norm, so the noise goes on both."""
    eqn, name, terms = site.eqn, site.eqn.name, terms_of(site.eqn.name, site.eqn.params, operands)
    if name in ("scatter-add", "scatter-sub"):  # How many land in one place is only known as it runs.
        counts = exactly(eqn, jnp.zeros_like(operands[0]), operands[1], jnp.ones_like(operands[2]))[0]
        terms = jnp.abs(counts).max(initial=0)  # type: ignore[assignment]
    bound = of_terms = noise.sum_bound(terms, matmul)
    if name == "reduce_sum" and terms > _STEPS_TO_A_BIAS and not site.ends_a_product:
        bound += _share_of_repeats(eqn, operands[0]) * terms / _STEPS_TO_A_BIAS * SINGLE
    if name in ("cumprod", "reduce_prod"):  # There, the terms' relative errors add up by themselves.
        of_terms = SINGLE
    if not (site.ends_a_product and noise.level.rounds_operands) or noise.level.narrow_sums:  # Or those err far more.
        operands = _with_noisy_terms(site, noise, list(operands), of_terms, matmul)
    return _on_floats(lambda y: noise.result(y, site.result.dtype, bound), exactly(eqn, *operands))


def _added_in_place(site: Site, noise: Rounding, x: Array, indices: Array, terms: Array) -> list[Array]:
    """A scatter with one term for each place rounds those places, and leaves the rest of x as it is."""
    (y,) = exactly(site.eqn, x, indices, terms)
    (sums,) = jax.linear_transpose(lambda z: exactly(site.eqn, jnp.zeros_like(y), indices, z)[0], wide(terms))(y)
    return exactly(site.eqn, y, indices, jnp.nan_to_num(noise.result(sums, site.result.dtype) - sums))


def _cast(site: Site, noise: Rounding, x: Array) -> Array:
    """A cast to 16 bits says that a kernel rounds there. The truth does not."""
    eqn, (y,) = site.eqn, exactly(site.eqn, x)
    if eqn.name == "reduce_precision":
        return noise.relative(y, 2.0 ** -(eqn.params["mantissa_bits"] + 1))
    to = eqn.params.get("rounds_to") or as_torch(eqn.outputs[0].aval.dtype)
    narrow = to if to.itemsize == 2 else noise.level.held_in(site.result.dtype)
    return noise.stored(y, narrow) if narrow and narrow is not noise.level.held_in(site.operands[0].dtype) else y


def without_blur(x: Array) -> Array:
    """Put a value back on fp32's grid if it lies only as far off that as `Rounding.untied` moves it."""
    if not is_float(x) or jnp.iscomplexobj(x):
        return x
    single = lax.reduce_precision(wide(x), 8, 23)
    return jnp.where(jnp.abs(x - single) <= 2.0**-36 * jnp.abs(single) + 1e-280, single, x)


def _is_power_of_two(x: Array) -> Array:
    return jnp.abs(jnp.frexp(x)[0]) == 0.5


def _is_exact_in_fp32(site: Site, level: Level, operands: Sequence[Array], result: Array) -> Array:
    """Where fp32 holds the operands and the result, so that every kernel gets that very value.

    A kernel may multiply by a reciprocal, so a quotient is exact only if the divisor is a power of two. A constant
    over itself, as in a quantiser's scale of 1, is exact too if its reciprocal gives that. A GPU's may not.
    """
    values = [without_blur(jnp.asarray(x, jnp.float64)) for x in (*operands, result)]  # An exponent may be an integer.
    is_exact = functools.reduce(jnp.logical_and, [lax.reduce_precision(x, 8, 23) == x for x in values])
    if site.eqn.name in ("exp2", "pow"):  # Only the powers of two are sure to come out exactly.
        is_of_two = values[0] == 2 if site.eqn.name == "pow" else True
        return is_exact & is_of_two & (values[-2] == jnp.round(values[-2]))
    if site.eqn.name != "div":
        return is_exact
    dividend, divisor, _ = values
    if level.tensor_cores or site.operands[1].dtype is not None:
        return is_exact & _is_power_of_two(divisor)
    by_reciprocal = lax.reduce_precision(dividend * lax.reduce_precision(1 / divisor, 8, 23), 8, 23)
    return is_exact & (_is_power_of_two(divisor) | ((dividend == divisor) & (by_reciprocal == 1)))


def _whole_if_near(exponent: Array) -> Array:
    """Take the noise off an exponent that is a whole number. With it, a negative base would give NaN."""
    if not is_float(exponent) or jnp.iscomplexobj(exponent):
        return exponent
    whole = jnp.round(exponent)
    return jnp.where(
        jnp.abs(exponent - whole) <= _NOISE_ON_AN_EXPONENT * jnp.maximum(jnp.abs(whole), 1), whole, exponent
    )


def noisily(site: Site, noise: Rounding, operands: Sequence[Array]) -> list[Array]:
    """Run the primitive in fp64, with the noise that its rule gives it."""
    eqn = site.eqn
    if eqn.name == "pow":
        operands = [operands[0], _whole_if_near(operands[1])]
    results = _with_noise(site, noise, operands)
    in_fp32 = not noise.level.held_in(site.result.dtype) and not is_chunked_product(site)
    if noise.seeks_ties and in_fp32 and eqn.name in _EXACT_IF_THEY_FIT and eqn.rule is not Rule.MOVE:
        (exact,) = exactly(eqn, *operands)
        if not jnp.iscomplexobj(exact):  # An exact value is no near tie: it goes the way that the reference's does.
            return [jnp.where(_is_exact_in_fp32(site, noise.level, operands, exact), exact, results[0])]
    return results


def _with_noise(site: Site, noise: Rounding, operands: Sequence[Array]) -> list[Array]:
    eqn, rule = site.eqn, site.eqn.rule
    if rule in (Rule.MOVE, Rule.KINK):
        return exactly(eqn, *operands)
    if rule is Rule.CAST:
        return [_cast(site, noise, *operands)]
    if rule is Rule.SUM and eqn.params.get("unique_indices"):
        return _added_in_place(site, noise, *operands)
    if rule is Rule.MATMUL:
        return _matmul(site, noise, operands)

    if rule is Rule.ARITHMETIC and is_chunked_product(site):
        if noise.level.rounds_operands or not site.is_summed:  # In fp32, the sum's noise on its terms covers this.
            operands = _operands_of_a_product(site, noise, operands, chunked=True)
    elif rule is Rule.ARITHMETIC and (narrow := noise.level.held_in(site.result.dtype)):
        # Eager code casts a table of constants, such as RoPE's cosines, to the dtype of what it meets.
        is_table = [
            x.dtype is None and is_float(v.aval) and v.aval.size > 1
            for x, v in zip(site.operands, eqn.inputs, strict=True)
        ]
        operands = [noise.stored(wide(x), narrow) if table else x for x, table in zip(operands, is_table, strict=True)]
    elif eqn.name == "exp" and not noise.level.held_in(site.result.dtype):  # both in one, as it is common
        return [noise.relative(exactly(eqn, *operands)[0], SINGLE * (SINGLE_STEP + jnp.abs(operands[0]).clip(max=999)))]
    elif rule is Rule.FUNCTION:
        operands = _on_floats(lambda x: noise.relative(x, SINGLE), operands[:1]) + list(operands[1:])
    elif rule is Rule.SOLVE:
        operands = _operands_of_a_product(site, noise, operands, chunked=True)

    if rule in (Rule.SUM, Rule.SOLVE):
        return _summed(site, noise, operands, matmul=rule is Rule.SOLVE)
    out = exactly(eqn, *_ready_to_spread(eqn, operands))
    # A sum puts noise on its terms, and rounded operands err far more than their product. These are the largest arrays.
    hidden = site.is_summed or (is_chunked_product(site) and noise.level.rounds_operands)
    if hidden and rule is Rule.ARITHMETIC and not noise.level.held_in(site.result.dtype):
        return out
    if rule is Rule.RUNNING_SUM:
        out = [noise.running(out[0], lambda errors: exactly(eqn, errors)[0])]
    return _on_floats(lambda y: noise.result(y, site.result.dtype), out)
