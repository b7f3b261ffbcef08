"""Upstream's other rules for fitting the factors, its `dQ`. They never pass. They let a failure name its cause.

All of them whiten the same gradients, and several agree with QUAD to first order in the factors' step.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import torch
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

import jax_ref

from ...declare.optimizer import Options, ReferenceFactory
from .reference import State, factor_axes, reference

_RULES = ("Q0.5EQ1.5", "QEQ", "QEP", "EQ", "QUAD4P", "PRO4P")  # The first is upstream's default.
_FIT_P = ("QUAD4P", "PRO4P")  # Their factors are those of the preconditioner itself, and not of its root.
_MOST_ROTATIONS, _SYMMETRIC_ENOUGH = 10, 1e-3


def _along(X: Array, axis: int, factor: Array) -> Array:
    """Multiply X along one axis by a dense or a diagonal factor."""
    X = jnp.moveaxis(X, axis, -1)
    return jnp.moveaxis(X @ factor.T if factor.ndim == 2 else X * factor, -1, axis)


def _times(X: Array, factors: Sequence[Array]) -> Array:
    for axis, factor in enumerate(factors):
        X = _along(X, axis, factor)
    return X


def _preconditioned(rule: str, X: Array, Qs: Sequence[Array]) -> Array:
    if rule in _FIT_P:
        return _times(X, Qs)
    return _times(_times(X, Qs), [Q.T for Q in Qs])


def _gram(X: Array, axis: int, Q: Array) -> Array:
    """X times itself over all other axes, in the shape of that axis's factor."""
    Z = jnp.moveaxis(X, axis, 0).reshape(X.shape[axis], -1)
    return Z @ Z.T if Q.ndim == 2 else (Z * Z).sum(1).reshape(Q.shape)


def _norm(A: Array, probe: Array | None, tiny: float) -> Array:
    """The largest element of a diagonal, or the bound on a dense matrix's norm that power iterations give."""
    if probe is None:
        return A.max()
    scale = jnp.abs(A).max() + tiny
    A = A / scale
    longest = A[jnp.linalg.norm(A, axis=1).argmax()]
    V = longest + jnp.sign(probe @ longest)[:, None] * probe
    for _ in range(2):
        V = V @ A
        V = V / (jnp.linalg.norm(V, axis=1, keepdims=True) + tiny) @ A
    return scale * jnp.linalg.norm(V, axis=1).max()


def _turned(Q: Array, probe: Array, tiny: float) -> list[Array]:
    """R Q, R^2 Q and R^3 Q, where R generates the rotation that takes Q towards symmetry.

    Upstream draws another probe for the norm of R. Any probe gives nearly the same.
    """
    R = Q.T - Q
    R = R / (_norm(R, probe, tiny) + tiny)
    return [R @ Q, R @ R @ Q, R @ R @ R @ Q]


def _rotated_once(Q: Array, probe: Array, tiny: float) -> Array:
    """Rotate to second order, by the angle up to 1/8 that gives the largest trace."""
    first, second, _ = _turned(Q, probe, tiny)
    slope, bend = jnp.trace(first), jnp.trace(second)
    angle = jnp.where(bend < 0, jnp.minimum(-slope / bend, 1 / 8), 1 / 8)
    return Q + angle * first + angle**2 / 2 * second


def _rotated_until_symmetric(Q: Array, probe: Array, tiny: float) -> Array:
    """Rotate to third order, again and again, by the angle up to 1/3 that gives the largest trace."""

    def rotate(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        Q, is_done = carry
        terms = _turned(Q, probe, tiny)
        a, b, c = map(jnp.trace, terms)
        angle = jnp.minimum((-b - jnp.sqrt(b * b - 1.5 * a * c)) / (0.75 * c), 1 / 3)
        rotated = Q + angle * terms[0] + angle**2 / 2 * terms[1] + angle**3 / 8 * terms[2]
        Q = jnp.where((a > 0) & (c < 0) & ~is_done, rotated, Q)
        return Q, jnp.abs(Q.T - Q).max() < _SYMMETRIC_ENOUGH * jnp.abs(Q).max()

    return lax.fori_loop(0, _MOST_ROTATIONS, rotate, (Q, jnp.array(False)))[0]


def _inverse_transposed(Q: Array) -> Array:
    return solve_triangular(Q, jnp.eye(len(Q))).T if Q.ndim == 2 else 1 / Q


def _sides(rule: str, X: Array, noise: Array, Qs: Sequence[Array]) -> list[tuple[Array, Array]]:
    """For each factor, the two terms that are equal on average once it has been fitted."""
    if rule == "EQ":
        forward, backward = _times(X, Qs), _times(noise, [_inverse_transposed(Q) for Q in Qs])
        return [(_gram(forward, axis, Q), _gram(backward, axis, Q)) for axis, Q in enumerate(Qs)]
    Y, sides = _preconditioned(rule, X, Qs), []
    for axis, Q in enumerate(Qs):
        count = Y.size / Y.shape[axis]
        if rule == "QEP":
            sides.append((_gram(_along(Y, axis, Q), axis, Q), count * (Q @ Q.T if Q.ndim == 2 else Q * Q)))
        else:
            sides.append((_gram(Y, axis, Q), count * (jnp.eye(len(Q)) if Q.ndim == 2 else jnp.ones_like(Q))))
    return sides


def _stepped(rule: str, Q: Array, E: Array, probe: Array | None, tiny: float) -> Array:
    """One factor after its step. E is the difference of its two terms, times the step's size."""
    if probe is None:
        return Q * (1 - E) ** (2 if rule == "QUAD4P" else 1)
    if rule == "QEQ":
        return Q - Q @ E
    if rule == "EQ":
        return Q - jnp.triu(E) @ Q
    Q = Q - E @ Q
    if rule == "QUAD4P":
        Q = Q - Q @ E
        return (Q + Q.T) / 2
    if rule == "Q0.5EQ1.5":
        return _rotated_once(Q, probe, tiny)
    if rule == "PRO4P":
        return _rotated_until_symmetric(Q, probe, tiny)
    return Q


def _balanced(Qs: Sequence[Array]) -> list[Array]:
    largest = jnp.stack([jnp.abs(Q).max() for Q in Qs])
    return [Q * gain for Q, gain in zip(Qs, jnp.exp(jnp.log(largest).mean()) / largest, strict=True)]


def _fitted(rule: str, sample: Array, state: State, draws: jax_ref.PSGDDraws, options: jax_ref.PSGDOptions) -> State:
    """The new factors and bounds. Only QEP's updates depend on balancing, and it balances before every fit."""
    Qs = [state[f"Q{axis}"] for axis in factor_axes(state)]
    if rule == "QEP":
        Qs = _balanced(Qs)
    noise = jnp.reshape(draws.noise, sample.shape)
    damped = sample + (options.damping + options.eps * jnp.abs(sample)) * noise
    fitted: State = {}
    for axis, (Q, (seen, wanted)) in enumerate(zip(Qs, _sides(rule, damped, noise, Qs), strict=True)):
        probe = None if Q.ndim < 2 else jnp.asarray(draws.probes[axis])
        if rule in ("EQ", "QEP"):
            latest = _norm(seen + wanted, probe, options.tiny)
        else:
            latest = _norm(seen, probe, options.tiny) + wanted.max()
        L = jnp.maximum(options.betaL * state[f"L{axis}"] + (1 - options.betaL) * latest, latest)
        E = options.lr_preconditioner / L * (seen - wanted)
        fitted |= {f"L{axis}": L, f"Q{axis}": _stepped(rule, Q, E, probe, options.tiny)}
    return {name: jnp.where(draws.update, x, state[name]) for name, x in fitted.items()}


def _reference_of(
    rule: str, *, machine_eps: float, machine_tiny: float, **given: object
) -> tuple[Callable[..., State], Callable[..., tuple[Array, State]]]:
    """As `reference`, but with another rule."""
    arguments: Options = given | {"machine_eps": machine_eps, "machine_tiny": machine_tiny}
    init_of_quad, _ = reference(**arguments)
    dtype = arguments["preconditioner_dtype"]
    known = {field.name for field in dataclasses.fields(jax_ref.PSGDOptions)}
    options = jax_ref.PSGDOptions(
        **{name: x for name, x in arguments.items() if name in known},
        eps=torch.finfo(dtype).eps if dtype else machine_eps,
        tiny=machine_tiny,
    )

    def init(param: Array, first_grads: Sequence[Array]) -> State:
        state = init_of_quad(param, first_grads)
        if rule in _FIT_P:
            return state | {f"Q{axis}": state[f"Q{axis}"] ** 2 for axis in factor_axes(state)}
        return state

    def update(grad: Array, state: State, param: Array, *, draws: jax_ref.PSGDDraws) -> tuple[Array, State]:
        shape = [n for n in param.shape if n != 1] or [1]
        beta = jnp.minimum(state["step"] / (state["step"] + 1), options.momentum)
        momentum = beta * state["momentum"] + (1 - beta) * grad
        fitted = _fitted(rule, (grad if options.whiten_grad else momentum).reshape(shape), state, draws, options)
        used = fitted if options.update_preconditioner_first else state
        U = _preconditioned(rule, momentum.reshape(shape), [used[f"Q{axis}"] for axis in factor_axes(state)])
        max_rms, max_abs = options.grad_clip_max_amps
        U = jnp.clip(U * jnp.minimum(1, max_rms / jnp.sqrt(jnp.mean(U * U))), -max_abs, max_abs)
        change = -options.lr * (U.reshape(param.shape) + options.weight_decay * param)
        return change, fitted | {"step": state["step"] + 1, "momentum": momentum}

    return init, update


OTHER_RULES: dict[str, ReferenceFactory] = {
    f'it follows upstream\'s dQ="{rule}", not "QUAD"': functools.partial(_reference_of, rule) for rule in _RULES
}
