"""PSGD with Kronecker factors and dQ="QUAD" (Xi-Lin Li, arXiv 1512.04202 and 2402.11858), as a pure init and step."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .fp64 import jit64, wide
from .marks import EXACT, Marks

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PSGDOptions:
    """The options of `PSGDQuad`, and two constants of the dtype that the kernel works in."""

    lr: float = 1e-3
    momentum: float = 0.95
    lr_preconditioner: float = 0.1
    preconditioner_init_scale: float | None = 1.0
    preconditioner_max_size: float = dataclasses.field(default=math.inf, metadata=_STATIC)
    preconditioner_max_skew: float = dataclasses.field(default=1.0, metadata=_STATIC)
    betaL: float = 0.9
    damping: float = 1e-9
    grad_clip_max_amps: tuple[float, float] = (2.0, 10.0)
    update_preconditioner_first: bool = dataclasses.field(default=True, metadata=_STATIC)
    whiten_grad: bool = dataclasses.field(default=True, metadata=_STATIC)
    weight_decay: float = 0.0
    eps: float = 2.0**-52
    tiny: float = 2.0**-1022


class PSGDState(NamedTuple):
    """One parameter's state. Q and L have an entry for each axis longer than 1; a scalar has one."""

    step: Array
    momentum: Array
    Q: tuple[Array, ...]
    L: tuple[Array, ...]


class PSGDDraws(NamedTuple):
    """One parameter's randomness in one step."""

    update: Array  # the coin that all parameters share
    balance: Array
    noise: Array  # standard normal, as many as the parameter has elements
    probes: tuple[Array | None, ...]  # standard normal [32, n] for each dense factor, None for a diagonal one


def psgd_quad_init(
    params: Sequence[Any], options: PSGDOptions = PSGDOptions(), first_grads: Sequence[Any] | None = None
) -> list[PSGDState]:
    """Each parameter's state. With `preconditioner_init_scale=None`, the scale comes from `first_grads`."""
    with jax.enable_x64(True):
        scale = options.preconditioner_init_scale
        if scale is None:
            if first_grads is None:
                raise ValueError("first_grads: expected the first gradients, since preconditioner_init_scale is None")
            moment = jnp.stack([jnp.mean(wide(G) ** 4) for G in first_grads]).max()
            scale = float((moment + options.damping**4) ** (-1 / 8))
        states = []
        for p in params:
            sizes = [n for n in p.shape if n != 1]
            largest = min(options.preconditioner_max_size**2, options.preconditioner_max_skew * math.prod(sizes))
            factors = [jnp.eye(n) if n * n <= largest else jnp.ones(n) for n in sizes] or [jnp.ones(())]
            Q = tuple(scale ** (1 / len(factors)) * factor for factor in factors)
            states.append(PSGDState(jnp.zeros(()), jnp.zeros(p.shape), Q, tuple(jnp.zeros(()) for _ in Q)))
        return states


def _precondition(X: Array, factors: Sequence[Array], marks: Marks) -> Array:
    for axis, Q in enumerate(factors):
        X = jnp.moveaxis(X, axis, -1)
        X = marks.dot("...j,jk->...k", X, marks.dot("ij,ik->jk", Q, Q)) if Q.ndim == 2 else X * marks.stored(Q * Q)
        X = jnp.moveaxis(X, -1, axis)
    return marks.stored(X)


def _norm_bound(A: Array, probe: Array, tiny: float, marks: Marks) -> Array:
    s = A.diagonal().max() + tiny
    A = marks.stored(A / s)
    a = A[marks.argmax(jnp.linalg.norm(A, axis=1))]
    V = a + marks.sign(probe @ a, jnp.linalg.norm(a))[:, None] * probe
    for _ in range(2):
        V = marks.dot("pi,ij->pj", V, A)
        V = marks.dot("pi,ij->pj", V / marks.stored(jnp.linalg.norm(V, axis=1, keepdims=True) + tiny), A)
    return s * marks.stored(jnp.linalg.norm(V, axis=1).max())


def _running_bound(L: Array, latest: Array, betaL: float, marks: Marks) -> Array:
    """In a near tie, rounding can make `latest` the result, which then has its precision and not L's."""
    blended = betaL * L + (1 - betaL) * latest
    lifted = (blended > latest) & (marks.sign(blended - latest, latest) < 0)
    return marks.single(jnp.where(lifted, marks.stored(blended), jnp.maximum(blended, latest)))


def _fit(X: Array, state: PSGDState, draws: PSGDDraws, o: PSGDOptions, marks: Marks) -> PSGDState:
    Y = _precondition(
        marks.stored(X + (o.damping + o.eps * jnp.abs(X)) * wide(draws.noise).reshape(X.shape)), state.Q, marks
    )
    Qs, Ls = [], []
    for axis, (Q, L, probe) in enumerate(zip(state.Q, state.L, draws.probes, strict=True)):
        Z = jnp.moveaxis(Y, axis, 0).reshape(Y.shape[axis], -1)
        n, c = Z.shape
        A = marks.stored(marks.dot("ic,jc->ij", Z, Z) if Q.ndim == 2 else (Z * Z).sum(1), c)
        latest = marks.stored((_norm_bound(A, wide(probe), o.tiny, marks) if Q.ndim == 2 else A.max()) + c)
        L = _running_bound(L, latest, o.betaL, marks)
        h = o.lr_preconditioner / (2 * L)
        if Q.ndim == 2:
            F = jnp.eye(n) - h * (A - c * jnp.eye(n))
            Q = marks.stored(marks.dot("ij,jk->ik", marks.dot("ij,jk->ik", F, Q), F))
            Q = (Q + Q.T) / 2
        else:
            Q = Q * marks.alike(1 - h * (A - c)).reshape(Q.shape) ** 2
        Qs.append(Q)
        Ls.append(L)
    tops = jnp.stack([jnp.abs(Q).max() for Q in Qs])
    gains = jnp.where(draws.balance, marks.stored(jnp.exp(jnp.log(tops).mean()) / marks.stored(tops)), 1)
    fitted = state._replace(Q=tuple(marks.stored(Q * gain) for Q, gain in zip(Qs, gains, strict=True)), L=tuple(Ls))
    return jax.tree.map(lambda new, old: jnp.where(draws.update, new, old), fitted, state)


@jit64
def psgd_quad_step(
    param: Array,
    grad: Array,
    state: PSGDState,
    draws: PSGDDraws,
    options: PSGDOptions = PSGDOptions(),
    *,
    marks: Marks = EXACT,
) -> tuple[Array, PSGDState]:
    """One parameter after one step, and its new state."""
    o, state = options, jax.tree.map(wide, state)
    shape = [n for n in param.shape if n != 1] or [1]
    G = wide(grad).reshape(shape)
    b = jnp.minimum(state.step / (state.step + 1), o.momentum)
    m = marks.stored(marks.stored(b * state.momentum.reshape(shape)) + marks.single((1 - b) * G))
    fitted = _fit(G if o.whiten_grad else m, state, draws, o, marks)

    U = _precondition(m, (fitted if o.update_preconditioner_first else state).Q, marks)
    max_rms, max_abs = o.grad_clip_max_amps
    rms = jnp.sqrt(jnp.mean(U * U))
    U = jnp.clip(U * jnp.where(rms > max_rms, marks.stored(max_rms / rms), 1), -max_abs, max_abs)
    decayed = marks.stored(wide(param) * (1 - o.lr * o.weight_decay))
    new = marks.stored(decayed - o.lr * marks.stored(U).reshape(param.shape))
    return new, fitted._replace(step=state.step + 1, momentum=m.reshape(param.shape))
