"""The references of the ready ops. They mark nothing, as a user's would not, and expect fp64 arrays with x64 on."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import Array

from .marks import EXACT
from .solve import inverse_of_identity_plus


def attention(
    query: Array,
    key: Array,
    value: Array,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window_size: tuple[int, int] | None = None,
) -> Array:
    """Compute softmax attention on tensors [B, H, T, D].

    With a window, token t sees the keys from t - window_size[0] to t + window_size[1].
    """
    if enable_gqa:
        key, value = (jnp.repeat(x, query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    ahead = jnp.arange(key.shape[2]) - jnp.arange(query.shape[2])[:, None]
    if is_causal:
        scores = jnp.where(ahead <= 0, scores, -jnp.inf)
    if window_size:
        scores = jnp.where((-window_size[0] <= ahead) & (ahead <= window_size[1]), scores, -jnp.inf)
    return jax.nn.softmax(scores) @ value


def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    """Divide each row by its root mean square, and scale each column."""
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    """Give each row a mean of 0 and a variance of 1, and then scale and shift each column."""
    return rms_norm(x - x.mean(-1, keepdims=True), weight, eps) + bias


def swiglu(gate: Array, up: Array) -> Array:
    """Compute silu(gate) * up."""
    return gate * jax.nn.sigmoid(gate) * up


def cross_entropy(
    input: Array, target: Array, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
) -> Array:
    """Compute the loss of logits [rows, classes] for each row's class. A mean is over the rows that are not ignored."""
    log_p = jax.nn.log_softmax(input)
    counted = target != ignore_index
    losses = -jnp.take_along_axis(log_p, jnp.where(counted, target, 0)[:, None], 1)[:, 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * log_p.mean(-1)
    losses = jnp.where(counted, losses, 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum()}[reduction]


def rope(q: Array, k: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
    """Rotate q and k [B, H, T, D]. Channel d turns with d + D/2, so cos and sin [B, T, D] hold each angle twice."""

    def turned(x: Array) -> Array:
        first, second = jnp.split(x, 2, axis=-1)
        return x * cos[:, None] + jnp.concatenate([-second, first], -1) * sin[:, None]

    return turned(q), turned(k)


def matmul(a: Array, b: Array) -> Array:
    """Multiply two matrices."""
    return a @ b


def _token_by_token(S: Array, tokens: Sequence[Array]) -> tuple[Array, Array]:
    """Run the recurrence from the state [B, H, K, V] over q, k, v, g and beta [T, B, H, ...]. Return S and o."""

    def token(S: Array, x: Sequence[Array]) -> tuple[Array, Array]:
        q, k, v, g, beta = x
        S = jnp.exp(g)[..., None, None] * S
        S += k[..., None] * (beta[..., None] * (v - jnp.einsum("bhk,bhkv->bhv", k, S)))[..., None, :]
        return S, jnp.einsum("bhk,bhkv->bhv", q, S)

    return jax.lax.scan(jax.checkpoint(token), S, tokens)


def _in_chunks(S: Array, tokens: Sequence[Array]) -> tuple[Array, Array]:
    """Compute what `_token_by_token` does, 64 tokens at a time. Tokens of zeros fill the last chunk, and do nothing."""
    T = len(tokens[0])
    C = max(1, min(64, T))

    def chunked(x: Array) -> Array:  # [chunk, B, H, C, ...]
        return jnp.moveaxis(jnp.pad(x, [(0, -T % C)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, C, *x.shape[1:]), 1, 3)

    def chunk(S: Array, x: Sequence[Array]) -> tuple[Array, Array]:
        q, k, v, g, beta = x
        G = jnp.cumsum(g, -1)[..., None]  # the log decay from the chunk's start
        beta = beta[..., None]
        between = jnp.tril(jnp.exp(jnp.tril(G - G.mT, -1)))  # the decay from each token to each later one
        inverse = inverse_of_identity_plus(beta * (k @ k.mT) * between, EXACT)
        D = inverse @ (beta * v) - (inverse @ (beta * k * jnp.exp(G))) @ S
        o = (q * jnp.exp(G)) @ S + (q @ k.mT * between) @ D
        return jnp.exp(G[..., -1:, :]) * S + (k * between[..., -1, :, None]).mT @ D, o

    S, o = jax.lax.scan(jax.checkpoint(chunk), S, [*map(chunked, tokens)])
    return S, jnp.moveaxis(o, 3, 1).reshape(-1, *tokens[2].shape[1:])[:T]


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Sequence[int] | None = None,
    walk: Callable[[Array, Sequence[Array]], tuple[Array, Array]] = _token_by_token,
) -> tuple[Array, Array | None]:
    """Compute KDA with one log decay for each head. g and beta are [B, T, H], and the state is [N, H, K, V].

    `walk` runs the recurrence over one sequence. The other arguments and the results are those of fla-core's op.
    """
    if use_qk_l2norm_in_kernel:
        q, k = (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    B, T, H, K = q.shape
    bounds = cu_seqlens or (0, T)
    tokens = [x.swapaxes(0, 1) for x in (q * (K**-0.5 if scale is None else scale), k, v, g, beta)]
    states = jnp.zeros((B * (len(bounds) - 1), H, K, v.shape[3])) if initial_state is None else initial_state
    runs = [
        walk(S, [x[start:end] for x in tokens])
        for S, (start, end) in zip(jnp.split(states, len(bounds) - 1), pairwise(bounds), strict=True)
    ]
    final, o = (jnp.concatenate(parts) for parts in zip(*runs, strict=True))
    return o.swapaxes(0, 1), final if output_final_state else None


# Kernels take this form. Its rounding errors add up over a chunk, whereas the recurrence corrects them at each token.
gated_delta_rule_in_chunks = partial(gated_delta_rule, walk=_in_chunks)
