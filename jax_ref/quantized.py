"""The references of the quantising ops. Like those in `ready.py`, they mark nothing, and expect fp64 with x64 on."""

import jax
import jax.numpy as jnp
from jax import Array, lax

E4M3_MAX, E2M1_MAX = 448.0, 6.0
MX_GROUP, NV_GROUP, SCALE_BLOCK = 32, 16, 128
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # For each of eight columns, which nibble of their word holds it


def _largest_by_group(x: Array, group_size: int) -> Array:
    """Return the largest absolute value in each group along the last axis. The last group may be short."""
    padded = jnp.pad(jnp.abs(x), [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % group_size)])
    return padded.reshape(*x.shape[:-1], -1, group_size).max(-1)


def _for_each_element(of_groups: Array, group_size: int, length: int, axis: int = -1) -> Array:
    return lax.slice_in_dim(jnp.repeat(of_groups, group_size, axis), 0, length, axis=axis)


def quantize_fp8(x: Array, group_size: int) -> tuple[Array, Array]:
    """Scale each group along the last axis so that it just fits e4m3. Return it in that dtype, and the scales."""
    scales = jnp.maximum(_largest_by_group(x, group_size), 1e-10) / E4M3_MAX
    scaled = x / _for_each_element(scales, group_size, x.shape[-1])
    return scaled.clip(-E4M3_MAX, E4M3_MAX).astype(jnp.float8_e4m3fn), scales


def _mxfp4(x: Array, steps_up_from: float) -> tuple[Array, Array]:
    """Return x in e2m1, and the scale of each 32 values as its exponent plus 127.

    The scale takes a group's largest value to between 4 and 8. From `steps_up_from` on, it is twice that.
    """
    largest = _largest_by_group(x, MX_GROUP)
    fraction, exponent = jnp.frexp(largest)  # The fraction is at least 1/2, and below 1.
    exponent = exponent.astype(jnp.int64) - 3 + (fraction >= steps_up_from / 8)
    exponent = jnp.where(largest > 0, exponent, -127).clip(-127, 127)
    scales = lax.bitcast_convert_type((exponent + 1023) << 52, jnp.float64)
    scaled = x / _for_each_element(scales, MX_GROUP, x.shape[-1])
    return scaled.clip(-E2M1_MAX, E2M1_MAX).astype(jnp.float4_e2m1fn), exponent + 127


def quantize_mxfp4(x: Array) -> tuple[Array, Array]:
    """Quantise as the OCP's MX specification does. The scale is 2^(floor(log2(largest)) - 2)."""
    return _mxfp4(x, 8)


def quantize_mxfp4_even(x: Array) -> tuple[Array, Array]:
    """Quantise with the largest value rounded to two bits before the scale is taken from it."""
    return _mxfp4(x, 7)


def quantize_mxfp4_rceil(x: Array) -> tuple[Array, Array]:
    """Quantise with the least scale under which nothing saturates: 2^ceil(log2(largest / 6))."""
    return _mxfp4(x, E2M1_MAX + 2.0**-30)


def quantize_nvfp4(x: Array, global_scale: Array) -> tuple[Array, Array]:
    """Return x in e2m1, and a scale in e4m3 for each 16 values. x is about their product over `global_scale`."""
    wanted = _largest_by_group(x, NV_GROUP) * global_scale / E2M1_MAX
    scales = jnp.minimum(wanted, E4M3_MAX).astype(jnp.float8_e4m3fn)
    each = _for_each_element(scales.astype(x.dtype), NV_GROUP, x.shape[-1])
    scaled = jnp.where(each > 0, x * global_scale / each, 0)
    return scaled.clip(-E2M1_MAX, E2M1_MAX).astype(jnp.float4_e2m1fn), scales


def _best(probabilities: Array, k: int, renormalize: bool) -> tuple[Array, Array]:
    weights, ids = lax.top_k(probabilities, k)
    return weights / weights.sum(-1, keepdims=True) if renormalize else weights, ids


def topk_router(logits: Array, k: int, *, renormalize: bool) -> tuple[Array, Array]:
    """Return each token's k largest probabilities, and their experts. With `renormalize`, those add up to 1."""
    return _best(jax.nn.softmax(logits), k, renormalize)


def topk_router_by_logsumexp(logits: Array, k: int, *, renormalize: bool) -> tuple[Array, Array]:
    """Compute the same as kernels that keep a row's logsumexp do. They round it, which costs digits if it is large.

    Beyond 2^12 that would cost too many, so such a row is shifted first.
    """
    largest = lax.stop_gradient(logits).max(-1, keepdims=True)
    logits = jnp.where(jnp.abs(largest) < 2.0**12, logits, logits - largest)
    return _best(jnp.exp(logits - jax.nn.logsumexp(logits, -1, keepdims=True)), k, renormalize)


def _dequantized(x: Array, scales: Array) -> Array:
    """Along each axis there is one scale, one for each element, or one for each block."""
    for axis, length in enumerate(x.shape):
        if scales.shape[axis] not in (1, length):
            scales = _for_each_element(scales, SCALE_BLOCK, length, axis)
    return x * scales


def scaled_mm(
    a: Array,
    b: Array,
    scale_a: Array,
    scale_b: Array,
    bias: Array | None = None,
    out_dtype: object = None,
    use_fast_accum: bool = False,
) -> Array:
    """Multiply [M, K] by [K, N], each times its scales. The last two arguments change only how a kernel rounds."""
    y = _dequantized(a, scale_a) @ _dequantized(b, scale_b)
    return y if bias is None else y + bias


def _nibbles(words: Array, order: tuple[int, ...] = tuple(range(8))) -> Array:
    """Unpack each int32 along the last axis into eight numbers from 0 to 15."""
    return (words[..., None] >> 4 * jnp.array(order, words.dtype) & 15).reshape(*words.shape[:-1], -1)


def _int4_matmul(a: Array, codes: Array, scales: Array, zeros: Array | None) -> Array:
    group_size = len(codes) // len(scales)
    centred = codes - (8 if zeros is None else jnp.repeat(zeros, group_size, 0))
    return a @ (centred * jnp.repeat(scales, group_size, 0))


def gptq_matmul(a: Array, qweight: Array, scales: Array, qzeros: Array | None) -> Array:
    """Multiply [M, K] by int4 weights [K/8, N], with scales [groups, N] and zero points [groups, N/8], or else 8."""
    return _int4_matmul(a, _nibbles(qweight.T).T, scales, None if qzeros is None else _nibbles(qzeros))


def awq_matmul(a: Array, qweight: Array, scales: Array, qzeros: Array) -> Array:
    """Compute the same for weights [K, N/8]. They and the zero points have their columns interleaved."""
    return _int4_matmul(a, _nibbles(qweight, AWQ_ORDER), scales, _nibbles(qzeros, AWQ_ORDER))
