"""The references of paged and packed attention. They expect fp64 arrays with x64 on."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .serving import capped


def _is_seen(ahead: Array, causal: bool, window_size: tuple[int, int]) -> Array:
    """Whether a query sees a key that lies so many places after it. A side of the window that is -1 has no end."""
    left, right = window_size[0], 0 if causal else window_size[1]
    return ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))


def _scores(q: Array, k: Array, is_seen: Array, scale: float | None, softcap: float) -> Array:
    """The scores [B, T, key heads, group, S] of queries [B, T, H, D], under a mask [B, T, S].

    Consecutive query heads share a key head.
    """
    B, T, _, D = q.shape
    scores = jnp.einsum("btkgd,bskd->btkgs", q.reshape(B, T, k.shape[2], -1, D), k)
    scores = capped(scores * (D**-0.5 if scale is None else scale), softcap)
    return jnp.where(is_seen[:, :, None, None], scores, -jnp.inf)


def _weighted(weights: Array, v: Array) -> Array:
    return jnp.einsum("btkgs,bskd->btkgd", weights, v).reshape(*weights.shape[:2], -1, v.shape[-1])


def _attend(
    q: Array, k: Array, v: Array, is_seen: Array, scale: float | None, softcap: float, sinks: Array | None = None
) -> tuple[Array, Array]:
    """Return the output and the logsumexp. A query that sees nothing gives zeros.

    A sink is one more score of its head, which has no value.
    """
    scores = _scores(q, k, is_seen, scale, softcap)
    if sinks is not None:
        column = jnp.broadcast_to(sinks.reshape(*scores.shape[2:4], 1), (*scores.shape[:4], 1))
        scores = jnp.concatenate([scores, column], -1)
    is_blind = ~is_seen.any(-1)[:, :, None, None, None]
    weights = jnp.where(is_blind, 0, jax.nn.softmax(jnp.where(is_blind, 0, scores)))
    return _weighted(weights[..., : k.shape[1]], v), jax.nn.logsumexp(scores, -1).reshape(q.shape[:3])


def _attend_and_recompute(q: Array, k: Array, v: Array, is_seen: Array, scale: float | None, softcap: float) -> Array:
    """`_attend` with a fused kernel's backward, which computes the scores again and subtracts the saved logsumexp.

    The two roundings of a score then no longer cancel, as they do in a softmax's own derivative.
    """

    def forward(q: Array, k: Array, v: Array, is_seen: Array) -> tuple[Array, tuple[Array, ...]]:
        o, lse = _attend(q, k, v, is_seen, scale, softcap)
        return o, (q, k, v, is_seen, o, jnp.where(is_seen.any(-1)[..., None], lse, 0))

    def backward(saved: tuple[Array, ...], do: Array) -> tuple[Array | None, ...]:
        q, k, v, is_seen, o, lse = saved
        scores, through_scores = jax.vjp(lambda q, k: _scores(q, k, is_seen, scale, softcap), q, k)
        each_query = (*scores.shape[:4], 1)
        weights = jnp.exp(scores - lse.reshape(each_query))
        dweights, dv = jax.vjp(_weighted, weights, v)[1](do)
        return *through_scores(weights * (dweights - (do * o).sum(-1).reshape(each_query))), dv, None

    attend = jax.custom_vjp(lambda *args: forward(*args)[0])
    attend.defvjp(forward, backward)
    return attend(q, k, v, is_seen)


def attention_that_recomputes(
    query: Array,
    key: Array,
    value: Array,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window_size: tuple[int, int] | None = None,
) -> Array:
    """Compute the same as `ready.attention`, as a kernel does whose backward computes the scores again."""
    if enable_gqa:
        key, value = (jnp.repeat(x, query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    ahead = jnp.arange(key.shape[2]) - jnp.arange(query.shape[2])[:, None]
    is_seen = _is_seen(ahead, is_causal, window_size or (-1, -1))[None]
    q, k, v = (x.swapaxes(1, 2) for x in (query, key, value))
    return _attend_and_recompute(q, k, v, is_seen, scale, 0.0).swapaxes(1, 2)


def _sequences_and_places(tokens: int, cu_seqlens: Array) -> tuple[Array, Array]:
    """For each of the last so many tokens of a pack: its sequence, and its place in that."""
    index = cu_seqlens[-1] - tokens + jnp.arange(tokens)
    sequence = (cu_seqlens[1:] <= index[:, None]).sum(1)
    return sequence, index - cu_seqlens[sequence]


def _mask_of_a_pack(
    queries: int,
    keys: int,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    bottom_right: bool = True,
) -> Array:
    of_query, query_place = _sequences_and_places(queries, cu_seqlens_q)
    of_key, key_place = _sequences_and_places(keys, cu_seqlens_k)
    if bottom_right:
        query_place += (jnp.diff(cu_seqlens_k) - jnp.diff(cu_seqlens_q))[of_query]
    return (of_key == of_query[:, None]) & _is_seen(key_place - query_place[:, None], causal, window_size)


def packed_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    bottom_right: bool = True,
) -> Array:
    """Compute attention within each sequence of a pack [tokens, H, D]. The tensors may hold only its last sequences.

    With `bottom_right`, a sequence's last query is level with its last key. Otherwise the first ones are level.
    """
    is_seen = _mask_of_a_pack(len(q), len(k), cu_seqlens_q, cu_seqlens_k, causal, window_size, bottom_right)
    return _attend(q[None], k[None], v[None], is_seen[None], softmax_scale, softcap)[0][0]


def packed_attention_that_recomputes(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    *maxima: int,
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    **mask: Any,
) -> Array:
    """Compute the same as a kernel whose backward computes the scores again."""
    is_seen = _mask_of_a_pack(len(q), len(k), cu_seqlens_q, cu_seqlens_k, **mask)
    return _attend_and_recompute(q[None], k[None], v[None], is_seen[None], softmax_scale, softcap)[0]


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    seq_lens: Array,
    cu_seqlens_q: Array | None = None,
    max_seqlen_q: int = 1,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    sinks: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    return_lse: bool = False,
) -> tuple[Array, Array | None]:
    """Compute causal attention for queries [tokens, H, D] on caches [pages, page size, key heads, D].

    Sequence n has `seq_lens[n]` keys, in the pages that its row of the table names. Its queries are its last tokens:
    one, or those between its `cu_seqlens_q`. Pages wrap around, so the caches may be only the last pages of larger
    ones. A scale multiplies what its cache holds.
    """
    bounds = jnp.arange(len(q) + 1) if cu_seqlens_q is None else cu_seqlens_q
    key_place = jnp.arange(block_table.shape[1] * k_cache.shape[1])
    is_cached = key_place < seq_lens[:, None]

    def gathered(cache: Array, scale: Array | None) -> Array:
        rows = cache[block_table % len(cache)].reshape(*is_cached.shape, *cache.shape[2:])
        rows = jnp.where(is_cached[..., None, None], rows, 0)
        return rows if scale is None else rows * scale

    steps = jnp.arange(max_seqlen_q)
    queries = q[jnp.minimum(bounds[:-1, None] + steps, len(q) - 1)]  # Those past a sequence's end are dropped below.
    query_place = (seq_lens - jnp.diff(bounds))[:, None] + steps
    is_seen = is_cached[:, None] & _is_seen(key_place - query_place[..., None], True, window_size)
    keys, values = gathered(k_cache, k_scale), gathered(v_cache, v_scale)
    o, lse = _attend(queries, keys, values, is_seen, softmax_scale, softcap, sinks)
    tokens = _sequences_and_places(len(q), bounds)
    return o[tokens], lse[tokens] if return_lse else None
