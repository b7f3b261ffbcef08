"""PSGD with Kronecker factors and dQ="QUAD" (Xi-Lin Li, arXiv 1512.04202 and 2402.11858), as a pure init and step."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .fp64 import jit64, wide
from .marks import EXACT, Marks

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PSGDOptions:
    """The options of `PSGDQuad`, which docs/psgd-quad.md describes, and two constants of the factors' dtype.

    Args:
        eps: the dtype's machine epsilon. The damping noise is at least this share of the sample that it is added to.
        tiny: the dtype's smallest normal number, which keeps a norm from being zero.

    Example:
        >>> options = PSGDOptions(lr=0.01, momentum=0.9)
    """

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
    """One parameter's state, which `psgd_quad_init` makes.

    Args:
        step: how many steps the parameter has taken.
        momentum: an array of the parameter's shape.
        Q: a factor for each axis longer than 1, dense [n, n] or diagonal [n]. A scalar has one factor.
        L: for each factor, the running bound that limits its step.
    """

    step: Array
    momentum: Array
    Q: tuple[Array, ...]
    L: tuple[Array, ...]


class PSGDDraws(NamedTuple):
    """One parameter's random numbers in one step.

    Args:
        update: whether this step fits the factors. All parameters share this coin.
        balance: whether this step rescales the factors to equal size.
        noise: standard normals, as many as the parameter has elements.
        probes: standard normals [32, n] for each dense factor, and None for each diagonal one.

    Example:
        >>> draws = PSGDDraws(True, False, np.random.normal(size=5), (None,))  # for a vector of 5
    """

    update: ArrayLike
    balance: ArrayLike
    noise: ArrayLike
    probes: tuple[ArrayLike | None, ...]


def factor_shapes(shape: Sequence[int], max_size: float, max_skew: float) -> list[tuple[int, ...]]:
    """The shape of each of a parameter's factors: [n, n] if it is dense, [n] if it is diagonal, and [] for a scalar."""
    largest = min(max_size**2, max_skew * math.prod(shape))
    shapes: list[tuple[int, ...]] = [(n, n) if n * n <= largest else (n,) for n in shape if n != 1]
    return shapes or [()]


def psgd_quad_init(
    params: Sequence[ArrayLike], options: PSGDOptions = PSGDOptions(), first_grads: Sequence[ArrayLike] | None = None
) -> list[PSGDState]:
    """Make the state that each parameter starts with.

    Args:
        params: the parameters, of which only the shapes matter.
        options: they decide which factors are dense, and the factors' scale.
        first_grads: the gradients of the first step. They set the scale if `preconditioner_init_scale` is None.

    Returns:
        One state for each parameter.

    Example:
        >>> (state,) = psgd_quad_init([np.zeros((40, 5))])
        >>> [Q.shape for Q in state.Q]
        [(40,), (5, 5)]
    """
    with jax.enable_x64(True):
        scale = options.preconditioner_init_scale
        if scale is None:
            if first_grads is None:
                raise ValueError("first_grads: expected the first gradients, since preconditioner_init_scale is None")
            moment = jnp.stack([jnp.mean(wide(G) ** 4) for G in first_grads]).max()
            scale = float((moment + options.damping**4) ** (-1 / 8))
        states = []
        for shape in map(jnp.shape, params):
            shapes = factor_shapes(shape, options.preconditioner_max_size, options.preconditioner_max_skew)
            factors = [jnp.eye(own[0]) if len(own) == 2 else jnp.ones(own) for own in shapes]
            Q = tuple(scale ** (1 / len(factors)) * factor for factor in factors)
            states.append(PSGDState(jnp.zeros(()), jnp.zeros(shape), Q, tuple(jnp.zeros(()) for _ in Q)))
        return states


def _precondition(X: Array, factors: Sequence[Array], marks: Marks) -> Array:
    """Multiply X along each axis by Q^T Q, where Q is that axis's factor."""
    for axis, Q in enumerate(factors):
        X = jnp.moveaxis(X, axis, -1)
        if Q.ndim == 2:
            X = marks.dot("...j,jk->...k", X, marks.dot("ij,ik->jk", Q, Q))
        else:
            X = X * marks.stored(Q * Q)
        X = jnp.moveaxis(X, -1, axis)
    return marks.stored(X)


def _norm_bound(A: Array, probe: Array, tiny: float, marks: Marks) -> Array:
    """Bound the spectral norm of a positive semidefinite A from below, by power iterations from the probe's rows."""
    scale = A.diagonal().max() + tiny
    A = marks.stored(A / scale)
    longest_row = A[marks.argmax(jnp.linalg.norm(A, axis=1))]
    V = longest_row + marks.sign(probe @ longest_row, jnp.linalg.norm(longest_row))[:, None] * probe
    for _ in range(2):
        V = marks.dot("pi,ij->pj", V, A)
        V = marks.dot("pi,ij->pj", V / marks.stored(jnp.linalg.norm(V, axis=1, keepdims=True) + tiny), A)
    return scale * marks.stored(jnp.linalg.norm(V, axis=1).max())


def _running_bound(L: Array, latest: Array, betaL: float, marks: Marks) -> Array:
    """Move L towards the latest bound, but never below it.

    In a near tie, rounding can make `latest` the result. The result then has the precision of `latest`, and not L's.
    """
    blended = betaL * L + (1 - betaL) * latest
    lifted = (blended > latest) & (marks.sign(blended - latest, latest) < 0)
    return marks.single(jnp.where(lifted, marks.stored(blended), jnp.maximum(blended, latest)))


def _fit(sample: Array, state: PSGDState, draws: PSGDDraws, options: PSGDOptions, marks: Marks) -> PSGDState:
    """Take one step of each factor towards whitening the sample, if this step's coin says so."""
    noise = wide(draws.noise).reshape(sample.shape)
    damped = marks.stored(sample + (options.damping + options.eps * jnp.abs(sample)) * noise)
    Y = _precondition(damped, state.Q, marks)
    Qs, Ls = [], []
    for axis, (Q, L, probe) in enumerate(zip(state.Q, state.L, draws.probes, strict=True)):
        Z = jnp.moveaxis(Y, axis, 0).reshape(Y.shape[axis], -1)
        n, c = Z.shape  # If Y is white, then A = Z Z^T is c times the identity.
        if Q.ndim == 2:
            assert probe is not None
            A = marks.stored(marks.dot("ic,jc->ij", Z, Z), c)
            norm = _norm_bound(A, wide(probe), options.tiny, marks)
        else:
            A = marks.stored((Z * Z).sum(1), c)
            norm = A.max()
        L = _running_bound(L, marks.stored(norm + c), options.betaL, marks)
        h = options.lr_preconditioner / (2 * L)
        if Q.ndim == 2:
            F = jnp.eye(n) - h * (A - c * jnp.eye(n))
            Q = marks.stored(marks.dot("ij,jk->ik", marks.dot("ij,jk->ik", F, Q), F))
            Q = (Q + Q.T) / 2
        else:
            Q = Q * marks.alike(1 - h * (A - c)).reshape(Q.shape) ** 2
        Qs.append(Q)
        Ls.append(L)
    largest = jnp.stack([jnp.abs(Q).max() for Q in Qs])
    gains = jnp.where(draws.balance, marks.stored(jnp.exp(jnp.log(largest).mean()) / marks.stored(largest)), 1)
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
    factor_marks: Marks | None = None,
) -> tuple[Array, PSGDState]:
    """Take one step of one parameter.

    Args:
        param: the parameter before the step.
        grad: its gradient.
        state: its state, from `psgd_quad_init` or from the step before.
        draws: the step's random numbers.
        options: those of this step, with any change that a scheduler has made.
        marks: what happens at the points where a kernel must round. By default nothing does.
        factor_marks: the same for the factors and their products, if those have a dtype of their own.

    Returns:
        The parameter after the step, and its new state.

    Example:
        >>> param, grad = np.zeros(5), np.ones(5)
        >>> (state,) = psgd_quad_init([param])
        >>> param, state = psgd_quad_step(param, grad, state, PSGDDraws(True, False, np.zeros(5), (None,)))
    """
    state, factor_marks = jax.tree.map(wide, state), factor_marks or marks
    shape = [n for n in param.shape if n != 1] or [1]
    G = wide(grad).reshape(shape)
    beta = jnp.minimum(state.step / (state.step + 1), options.momentum)
    momentum = marks.stored(marks.stored(beta * state.momentum.reshape(shape)) + marks.single((1 - beta) * G))
    fitted = _fit(G if options.whiten_grad else momentum, state, draws, options, factor_marks)

    U = _precondition(momentum, (fitted if options.update_preconditioner_first else state).Q, factor_marks)
    max_rms, max_abs = options.grad_clip_max_amps
    rms = jnp.sqrt(jnp.mean(U * U))
    U = jnp.clip(U * jnp.where(rms > max_rms, factor_marks.stored(max_rms / rms), 1), -max_abs, max_abs)
    decayed = marks.stored(wide(param) * (1 - options.lr * options.weight_decay))
    new = marks.stored(decayed - options.lr * marks.stored(U).reshape(param.shape))
    return new, fitted._replace(step=state.step + 1, momentum=momentum.reshape(param.shape))
