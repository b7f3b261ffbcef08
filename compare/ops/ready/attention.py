"""`attention`, with the signature of torch's `scaled_dot_product_attention`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jax_ref import ready as reference
from jax_ref.serving_attention import attention_that_recomputes

from ...declare import Case, Draw, Inputs, Kernel
from ..naming import BF16, DTYPES, FP16, FP32, named
from . import spaces
from .declaring import in_each_dtype, in_fp32, past_32_bits, ready
from .signatures import names_of, standing_for


def _inputs(
    T: int,
    S: int = 0,
    D: int = 64,
    B: int = 1,
    H: int = 2,
    group: int = 1,
    sharp: float = 1,
    means: tuple[float, float] = (0, 0),
    **options: Any,
) -> Callable[[Draw], Inputs]:
    """T queries and S keys, with the means of the keys and of the values. A score has the deviation `sharp`."""

    def draw_inputs(draw: Draw) -> Inputs:
        query, keys = draw.normal(B, H * group, T, D, std=sharp**0.5), (B, H, S or T, D)
        key, value = draw.normal(*keys, std=sharp**0.5, mean=means[0]), draw.normal(*keys, mean=means[1])
        inputs: Inputs = {"query": query, "key": key, "value": value}
        if group > 1:
            inputs["enable_gqa"] = True
        return inputs | options

    return draw_inputs


def _from_one_projection(draw: Draw) -> Inputs:
    """The inputs are strided as in a model: three slices of one tensor [B, T, 3, H, D]."""
    query, key, value = draw.normal(2, 150, 3, 2, 64).permute(2, 0, 3, 1, 4)
    return {"query": query, "key": key, "value": value, "is_causal": True}


def _seen(query: Tensor, key: Tensor, window_size: tuple[int, int], is_causal: bool) -> Tensor:
    everything = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool)
    return everything.tril(0 if is_causal else window_size[1]).triu(-window_size[0])


def _window_as_mask(kernel: Kernel) -> Kernel:
    """torch has no windows. A kernel with flash-attention's `window_size` gets that, and any other an `attn_mask`."""
    if "window_size" in names_of(kernel):
        return kernel

    @standing_for(kernel, {"attn_mask": "window_size"})
    def masked(
        query: Tensor, key: Tensor, value: Tensor, window_size: tuple[int, int] | None = None, **options: object
    ) -> object:
        if window_size:
            options["attn_mask"] = _seen(query, key, window_size, bool(options.pop("is_causal", False)))
        return kernel(query, key, value, **options)

    return masked


def _unfused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    seen = _seen(query, key, (key.shape[2], 0), True) if is_causal else attn_mask
    return (scores if seen is None else scores.masked_fill(~seen, -torch.inf)).softmax(-1) @ value


_AXES = ("batch", "head", "token", "channel")
ATTENTION = ready(
    "attention",
    F.scaled_dot_product_attention,
    _window_as_mask,
    summary="attention(query, key, value, is_causal, scale, enable_gqa), as torch's scaled_dot_product_attention",
    reference=reference.attention,
    kernel_form=attention_that_recomputes,
    plain=in_fp32(_unfused),
    axes=dict.fromkeys(("query", "key", "value", "y"), _AXES),
    differentiable=("query", "key", "value"),
    cases=(
        *in_each_dtype("causal", _inputs(T=150, B=2, is_causal=True), BF16, FP32),
        Case(named("fused-qkv", BF16), _from_one_projection, BF16, checks=("determinism", "stale", "configs")),
        Case(named("any-strides", BF16), _inputs(T=150, B=2, is_causal=True), BF16, quick=False, checks=("layout",)),
        *in_each_dtype("cross", _inputs(T=70, S=203, D=40, scale=0.3), FP16),
        *in_each_dtype("grouped", _inputs(T=150, B=2, D=32, group=3, is_causal=True), BF16),
        *in_each_dtype("window", _inputs(T=150, B=2, is_causal=True, window_size=(37, 0)), BF16),
        *in_each_dtype("two-sided-window", _inputs(T=150, B=2, window_size=(64, 5))),
        *in_each_dtype("sharp", _inputs(T=150, B=2, sharp=40, is_causal=True), BF16),
        *in_each_dtype("offset-keys", _inputs(T=150, B=2, means=(3, 0), is_causal=True)),
        *in_each_dtype("offset-values", _inputs(T=150, B=2, means=(0, 3), is_causal=True), BF16),
        *in_each_dtype("heads-of-128", _inputs(T=150, D=128, is_causal=True), *DTYPES),
        # Whole blocks of keys are masked before the first that a late query sees, and after the last.
        *in_each_dtype("narrow-window", _inputs(T=330, D=32, H=1, window_size=(20, 3)), BF16),
        *in_each_dtype("one-query", _inputs(T=1, S=4099, D=128, group=4, means=(0, 1))),
        *in_each_dtype("long", _inputs(T=2048, D=128, is_causal=True), gpu_gib=3),
        *in_each_dtype("long-offset-keys", _inputs(T=2048, D=128, means=(3, 0), is_causal=True), gpu_gib=3),
        *in_each_dtype("long-offset-values", _inputs(T=2048, D=128, means=(0, 3), is_causal=True), gpu_gib=3),
        past_32_bits(_inputs(T=512, D=128, B=2049, H=16, is_causal=True), "batch", 1, gpu_gib=52),
        spaces.ATTENTION,
    ),
)
