"""The references of the ready ops that are fused, and of the cache write. They expect fp64 arrays with x64 on."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .ready import cross_entropy, rms_norm

_LARGEST_FP8 = 448.0  # in e4m3


def _as_it_is(x: Array) -> Array:
    return x


def _stored(x: Array) -> Array:
    """Return x, as 1 * x + 0 * 0. That is a matmul, so the rounding model rounds x to the working dtype here."""
    return jnp.stack([x, jnp.zeros_like(x)], -1) @ jnp.array([1.0, 0.0])


def capped(x: Array, softcap: float | None) -> Array:
    """Bound x smoothly to the range of +-softcap. With None or 0, leave it as it is."""
    return softcap * jnp.tanh(x / softcap) if softcap else x


def linear_cross_entropy(
    input: Array,
    weight: Array,
    target: Array,
    bias: Array | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Array:
    """Compute the cross entropy of the logits `input @ weight.T + bias`, which `softcap` bounds by a tanh."""
    logits = _logits(input, weight, bias, _as_it_is)
    return cross_entropy(capped(logits, softcap), target, ignore_index, reduction, label_smoothing)


def linear_cross_entropy_with_stored_logits(
    input: Array,
    weight: Array,
    target: Array,
    bias: Array | None = None,
    softcap: float | None = None,
    **options: Any,
) -> Array:
    """Compute the same as a kernel that keeps each chunk's logits in the working dtype."""
    return cross_entropy(capped(_logits(input, weight, bias, _stored), softcap), target, **options)


def _logits(input: Array, weight: Array, bias: Array | None, keep: Callable[[Array], Array]) -> Array:
    product = keep(input @ weight.T)
    return product if bias is None else keep(product + bias)


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None,
    seq_idx: Array | None = None,
    initial_states: Array | None = None,
    return_final_states: bool = False,
    activation: str | None = None,
) -> tuple[Array, Array | None]:
    """Filter each channel of x [B, D, T] with its own weights [D, W]. The last weight is the present token's.

    A state [B, D, W - 1] holds the inputs before a call's first token. A token sees only those that have its `seq_idx`.
    """
    T, W = x.shape[2], weight.shape[1]
    before = jnp.zeros((*x.shape[:2], W - 1)) if initial_states is None else initial_states
    history = jnp.concatenate([before, x], -1)
    taps = [history[..., w : w + T] for w in range(W)]
    if seq_idx is not None:
        owners = jnp.pad(seq_idx, ((0, 0), (W - 1, 0)), constant_values=-1)
        taps = [jnp.where((owners[:, w : w + T] == seq_idx)[:, None], tap, 0) for w, tap in enumerate(taps)]
    y = (jnp.stack(taps, -1) * weight[:, None]).sum(-1)
    if bias is not None:
        y += bias[:, None]
    if activation:
        y *= jax.nn.sigmoid(y)
    return y, history[..., T:] if return_final_states else None


def fused_add_rms_norm(x: Array, residual: Array, weight: Array, eps: float) -> tuple[Array, Array]:
    """Return the RMSNorm of `x + residual`, and that sum."""
    return rms_norm(x + residual, weight, eps), x + residual


def fused_add_rms_norm_of_the_stored_sum(x: Array, residual: Array, weight: Array, eps: float) -> tuple[Array, Array]:
    """Compute the same as a kernel that normalises the sum as it has stored it, in the working dtype."""
    return rms_norm(_stored(x + residual), weight, eps), x + residual


def _written(cache: Array, rows: Array, slot_mapping: Array, scale: Array | None) -> Array:
    slots = cache.reshape(-1, *cache.shape[2:])
    if scale is not None:
        rows /= scale
        rows = jnp.where(rows > _LARGEST_FP8, _LARGEST_FP8, jnp.where(rows < -_LARGEST_FP8, -_LARGEST_FP8, rows))
    places = jnp.where(slot_mapping < 0, len(slots), slot_mapping % len(slots))
    return slots.at[places].set(rows, mode="drop").reshape(cache.shape)


def cache_write(
    key: Array,
    value: Array,
    key_cache: Array,
    value_cache: Array,
    slot_mapping: Array,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
) -> tuple[Array, Array, Array | None]:
    """Put each token's key and value [T, H, D] into its slot of the caches [pages, page size, H, D].

    A negative slot is padding. Slots wrap around, so the caches may be only the last pages of larger ones. With scales,
    the caches are in e4m3: a value is divided by its scale, and saturates. The result is not yet rounded.

    Returns both caches and, unless they are in e4m3, a mask of their negative zeros, which `==` cannot tell.
    """
    keys, values = _written(key_cache, key, slot_mapping, k_scale), _written(value_cache, value, slot_mapping, v_scale)
    both = jnp.concatenate([keys, values], -1)
    return keys, values, (both == 0) & jnp.signbit(both) if k_scale is None else None
