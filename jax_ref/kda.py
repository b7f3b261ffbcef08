"""Kimi Delta Attention: its inputs' activations, and the recurrence that defines it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .fp64 import jit64, wide
from .marks import EXACT, Marks
from .packing import Packing, over_chunks


class Tokens(NamedTuple):
    """What the recurrence reads, [B, T, HV, ...]: q is scaled, g is the log decay, beta has a last axis of 1 or V."""

    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array


def activate(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    marks: Marks,
    *,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
    safe_gate: bool = False,  # a promise to the kernel; the maths is the same
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
) -> Tokens:
    q, k, v, g, beta = map(wide, (q, k, v, g, beta))
    (H, K), HV = q.shape[2:], v.shape[2]
    if use_qk_l2norm_in_kernel:
        q, k = (x / marks.single(jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)) for x in (q, k))
    if use_gate_in_kernel:
        rate = 1.0 if A_log is None else marks.single(jnp.exp(wide(A_log).reshape(HV, 1)))
        x = marks.single(g if dt_bias is None else g + wide(dt_bias).reshape(HV, K))
        g = marks.single(-rate * jax.nn.softplus(x) if lower_bound is None else lower_bound * sigmoid(rate * x))
    if use_beta_sigmoid_in_kernel:
        beta = marks.single(sigmoid(beta) * (2 if allow_neg_eigval else 1))
    q, k = (jnp.repeat(x, HV // H, axis=2) for x in (q, k))
    return Tokens(q * (K**-0.5 if scale is None else scale), k, v, g, beta if beta.ndim == 4 else beta[..., None])


def in_sequences(tokens: Sequence[Array], cu_seqlens: Sequence[int] | None) -> list[Array]:
    """Put zeros after the last sequence. A NaN there would otherwise reach the gradients through the activations."""
    if cu_seqlens is None or cu_seqlens[-1] >= tokens[0].shape[1]:
        return list(tokens)
    return [jnp.asarray(x).at[:, cu_seqlens[-1] :].set(0) for x in tokens]


def sigmoid(x: Array) -> Array:
    # The usual derivative s (1 - s) cancels, even in fp64, once x is past 30.
    return jnp.exp(-jax.nn.softplus(-x))


def first_state(
    x: Tokens, sequences: int, initial_state: Array | None, state_v_first: bool, has_initial_state: Array | None = None
) -> Array:
    """The states [N, HV, K, V] that the sequences start from."""
    if initial_state is None:
        return jnp.zeros((sequences, *x.k.shape[2:], x.v.shape[3]))
    S = wide(initial_state).mT if state_v_first else wide(initial_state)
    return S if has_initial_state is None else jnp.where(jnp.asarray(has_initial_state)[:, None, None, None], S, 0)


def walk(
    x: Tokens, S: Array, packing: Packing, marks: Marks, keep_states: bool = False
) -> tuple[Array, Array, Array | None]:
    """From the states S [N, HV, K, V]: the last ones, o, and if asked the states after each token, [token, N, ...]."""

    def token(before: Array, inputs: tuple[Tokens, Array]) -> tuple[Array, Any]:
        (x, real), K = inputs, before.shape[2]
        S = marks.single(jnp.exp(x.g))[..., None] * before
        recalled = (S * marks.single(x.k, K)[..., None]).sum(-2)
        S = marks.single(S + x.k[..., None] * marks.single(x.beta * (x.v - recalled))[..., None, :])
        o = (S * marks.single(x.q, K)[..., None]).sum(-2)
        S = jnp.where(real[:, None, None, None], S, before)  # Padding is entitled to no rounding.
        return S, (o, S if keep_states else None)

    def block(S: Array, x: tuple[Tokens, Array]) -> tuple[Array, Any]:
        S, (o, states) = jax.lax.scan(token, S, jax.tree.map(lambda y: y.swapaxes(0, 1), x))
        return S, (o.swapaxes(0, 1), states)

    S, (o, states) = over_chunks(block, S, (jax.tree.map(packing.chunked, x), packing.real))
    return S, packing.unchunked(o), None if states is None else states.reshape(-1, *S.shape)


@jit64
def kda_recurrent(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    cu_seqlens: Sequence[int] | None = None,
    state_v_first: bool = False,
    has_initial_state: Array | None = None,
    marks: Marks = EXACT,
    **options: Any,
) -> tuple[Array, Array | None]:
    """o [B, T, HV, V] and the final state [N, HV, K, V] or None. `options` are the keywords of `activate`."""
    q, k, v, g, beta = in_sequences((q, k, v, g, beta), cu_seqlens)
    x = activate(q, k, v, g, beta, marks, **options)
    packing = Packing(q.shape[0], q.shape[1], None, cu_seqlens)
    S = first_state(x, packing.sequences, initial_state, state_v_first, has_initial_state)
    S, o, _ = walk(x, S, packing, marks)
    return o, (S.mT if state_v_first else S) if output_final_state else None
