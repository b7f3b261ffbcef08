"""`cache_write`, with the signature of vLLM's `reshape_and_cache_flash`."""

import math
from typing import Any

import torch
from torch import Tensor

from jax_ref import serving as reference

from ...declare import Draw, Inputs, Kernel, Space
from ...declare.case import Choice
from ..naming import BF16, DTYPES, FP32
from .binding import Binding, argument
from .caches import (
    CACHE_AXES,
    FP8,
    HUGE_PAGE,
    HUGE_PAGES,
    LARGEST_FP8,
    LAYOUTS,
    PAGE_SIZES,
    PAGES_IN_USE,
    is_unusual_page,
    laid_out,
    scale_for,
    spellings_of_a_cache,
)
from .declaring import in_each_dtype, past_32_bits, ready_with
from .drawing import HEADS, OFF_OR_ON, ROWS, shuffled, side_by_side, usual_but

_SPELLINGS = (
    argument("key", "k", "cache_k"),
    argument("value", "v", "cache_v"),
    argument("key_cache", "k_cache", "k_buffer", "k_pages"),
    argument("value_cache", "v_cache", "v_buffer", "v_pages"),
    argument("slot_mapping", "slots", "loc", "indices"),
    *spellings_of_a_cache("key_cache"),
)


def _adapt(kernel: Kernel) -> Kernel:
    binding = Binding(kernel, reference.cache_write, _SPELLINGS)

    def run(given: Inputs) -> object:
        """The caches themselves are judged, whatever the kernel returns."""
        binding.call(given)
        keys, values = given["key_cache"], given["value_cache"]
        if keys.dtype is FP8:
            return keys, values, None
        return keys, values, torch.cat([(x == 0) & x.signbit() for x in (keys, values)], -1)

    return binding.as_kernel(run)


def _as_cached(rows: Tensor, scale: Tensor | None) -> Tensor:
    return rows if scale is None else (rows.float() / scale).clamp(-LARGEST_FP8, LARGEST_FP8).to(FP8)


def _by_indexing(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    is_real, page_size = slot_mapping >= 0, key_cache.shape[1]
    slots = slot_mapping[is_real]
    key_cache[slots // page_size, slots % page_size] = _as_cached(key[is_real], k_scale)
    value_cache[slots // page_size, slots % page_size] = _as_cached(value[is_real], v_scale)


def _token_by_token(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    for token, slot in enumerate(slot_mapping.tolist()):
        if slot >= 0:
            place = divmod(slot, key_cache.shape[1])
            key_cache[place], value_cache[place] = _as_cached(key[token], k_scale), _as_cached(value[token], v_scale)


def _slot_mapping(draw: Draw, tokens: int, slots: int, page: int, regime: str) -> Tensor:
    inner = shuffled(draw, slots - 2) + 1
    if regime == "prefill":  # It starts inside a page, and fills others that lie anywhere.
        return (shuffled(draw, slots // page)[:, None] * page + torch.arange(page)).flatten()[page // 2 :][:tokens]
    if regime == "padding":  # The first slot and the last are free, since a -1 may be clamped or may wrap.
        return inner[:tokens].masked_fill((torch.arange(tokens) % 3 == 1) | (torch.arange(tokens) > 0.8 * tokens), -1)
    if regime == "all-padding":
        return torch.full((tokens,), -1)
    return torch.cat([torch.tensor([slots - 1, 0]), inner])[:tokens][shuffled(draw, tokens)]


def _with_special_values(x: Tensor) -> None:
    """Arithmetic changes these, and so does a way through another dtype. A copy does not."""
    info = torch.finfo(x.dtype)
    special = (-0.0, math.nan, math.inf, -math.inf, info.max, info.tiny / 4, -info.tiny)
    for offset, value in enumerate(special):
        x.view(-1)[offset::23] = value


def _inputs(draw: Draw, tokens: int, H: int, D: int, page: int, fp8: bool, regime: str) -> Inputs:
    pages = tokens // page + 3
    key, value = draw.normal(tokens, H, D), draw.normal(tokens, H, D, std=3)
    caches = [draw.normal(pages, page, H, D) for _ in range(2)]
    scales = {"k_scale": scale_for(draw, key), "v_scale": scale_for(draw, value)} if fp8 else {}
    if regime == "special-values":
        for x in (key, value, *caches):
            _with_special_values(x)
    elif regime == "nan-in-the-cache":
        for x in caches:
            x[..., ::2] = math.nan
    elif regime == "saturated":
        key, value = key * 16, value * 16
    elif regime == "tiny":  # These are subnormal in fp8.
        key, value = key * 2.0**-13, value * 2.0**-13
    elif regime == "fused-qkv":
        _, key, value = side_by_side(draw.normal(tokens, 2 * H, D), key, value)
    elif regime == "only-value-strided":  # RoPE has made a new tensor of the keys.
        _, value = side_by_side(key, value)
    key_cache, value_cache = (x.to(FP8) if fp8 else x for x in caches)
    key_cache, value_cache = laid_out(key_cache, value_cache, regime)
    slot_mapping = _slot_mapping(draw, tokens, pages * page, page, regime)
    inputs = {"key": key, "value": value, "key_cache": key_cache, "value_cache": value_cache}
    return inputs | {"slot_mapping": slot_mapping} | scales


_IN_FP8: dict[str, Any] = {"output_dtypes": {"keys": FP8, "values": FP8}}
_NEEDS_FP8 = {"saturated": True, "tiny": True, "special-values": False}


def _fields(choice: Choice) -> dict[str, object]:
    return {"optional": is_unusual_page(choice["page"])} | (_IN_FP8 if choice["fp8"] else {})


_SPACE = Space(
    _inputs,
    sizes={"tokens": ROWS[:-1], "H": (2, 3, 1, 8), "D": HEADS, "page": PAGE_SIZES},
    options={"fp8": OFF_OR_ON},
    regimes={
        "regime": (
            *("usual", "prefill", "padding", "all-padding", "nan-in-the-cache"),
            *(*_NEEDS_FP8, "fused-qkv", "only-value-strided", *LAYOUTS),
        )
    },
    allows=lambda choice: choice["fp8"] == _NEEDS_FP8.get(choice["regime"], choice["fp8"]),
    fields=_fields,
)


def _into_a_huge_cache(draw: Draw, pages: int = HUGE_PAGES) -> Inputs:
    page, H, D = HUGE_PAGE
    inputs = {"key": draw.normal(70, H, D), "value": draw.normal(70, H, D)}
    inputs |= {"key_cache": draw.normal(pages, *HUGE_PAGE), "value_cache": draw.normal(pages, *HUGE_PAGE)}
    return inputs | {"slot_mapping": pages * page - 1 - 13 * torch.arange(70)}


CACHE_WRITE = ready_with(
    _adapt,
    "cache_write",
    _by_indexing,
    _token_by_token,
    summary="cache_write(key, value, key_cache, value_cache, slot_mapping, k_scale, v_scale), as vLLM's",
    reference=reference.cache_write,
    outputs=("keys", "values", "negative_zeros"),
    axes={
        **dict.fromkeys(("key", "value"), ("token", "head", "channel")),
        **dict.fromkeys(("key_cache", "value_cache", "keys", "values", "negative_zeros"), CACHE_AXES),
        "slot_mapping": ("token",),
    },
    mutates=("key_cache", "value_cache"),
    cases=(
        *in_each_dtype("padded-batch", usual_but(_SPACE, regime="padding"), BF16, every_check=True),
        *in_each_dtype("special-values", usual_but(_SPACE, regime="special-values"), *DTYPES),
        *in_each_dtype("llama-heads", usual_but(_SPACE, tokens=5, H=8, D=128), *DTYPES),
        *in_each_dtype("wide-rows", usual_but(_SPACE, tokens=3, H=40, D=128), BF16),
        *in_each_dtype("odd-rows", usual_but(_SPACE, tokens=5, H=3, D=80, page=48), FP32, optional=True),
        *in_each_dtype("fp8-llama-heads", usual_but(_SPACE, tokens=5, H=8, D=128, fp8=True), BF16, **_IN_FP8),
        *in_each_dtype("many-tokens", usual_but(_SPACE, tokens=70000, H=1, regime="prefill"), gpu_gib=3),
        past_32_bits(_into_a_huge_cache, "page", PAGES_IN_USE, gpu_gib=44),
        _SPACE,
    ),
)
