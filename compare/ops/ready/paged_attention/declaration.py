"""The op `paged_attention`, its listed cases, and its kernels in plain torch."""

import functools
from typing import Any

import torch
from torch import Tensor

from jax_ref import serving_attention as reference

from ...naming import BF16, DTYPES, FP16, FP32
from ..attending import NO_WINDOW, Attend, by_torch, seen_by, unfused
from ..caches import CACHE_AXES, PAGES_IN_USE
from ..declaring import in_each_dtype, past_32_bits, ready_with
from ..drawing import usual_but
from .adapter import adapt
from .inputs import SPACE, from_a_huge_cache


def _gathered(cache: Tensor, pages: Tensor, count: int, scale: Tensor | None) -> Tensor:
    rows = cache[pages[: -(-count // cache.shape[1])]].flatten(0, 1)[:count]
    return rows if scale is None else rows.float() * scale


def _each_sequence(
    attend: Attend,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if return_lse:
        attend = unfused
    results = []
    queries = q.split(1 if cu_seqlens_q is None else cu_seqlens_q.diff().tolist())
    for own, pages, count in zip(queries, block_table, seq_lens.tolist(), strict=True):
        k, v = _gathered(k_cache, pages, count, k_scale), _gathered(v_cache, pages, count, v_scale)
        results.append(attend(own, k, v, seen_by(own, k, True, window_size), softmax_scale, softcap, sinks))
    outputs, logsumexps = zip(*results, strict=True)
    return torch.cat(outputs), torch.cat(logsumexps) if return_lse else None


_DEEPSEEK: dict[str, Any] = {"mla": True, "D": 512, "rope_size": 64, "H": 1, "group": 16, "page": 64, "B": 2}
_GPT_OSS: dict[str, Any] = {"S": 300, "H": 1, "group": 8, "B": 3, "window": True, "left": 127, "sinks": True}
_EVERY_OPTION: dict[str, Any] = dict.fromkeys(("window", "sinks", "return_lse", "fp8"), True)
_EVERY_OPTION |= {"B": 5, "queries": "ragged", "softcap": 2.0, "softmax_scale": 0.3}
_ONE_HEAD: dict[str, Any] = {"B": 2, "H": 1, "group": 2, "D": 32}
_PREFILL: dict[str, Any] = _ONE_HEAD | {"B": 3, "S": 200, "queries": "prefill"}
PAGED_ATTENTION = ready_with(
    adapt,
    "paged_attention",
    functools.partial(_each_sequence, by_torch),
    functools.partial(_each_sequence, unfused),
    summary="paged_attention(q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q, softmax_scale, ...), as vLLM's",
    reference=reference.paged_attention,
    outputs=("o", "lse"),
    output_dtypes={"lse": FP32},
    axes={
        **dict.fromkeys(("q", "o"), ("token", "head", "channel")),
        **dict.fromkeys(("k_cache", "v_cache"), CACHE_AXES),
        **{"lse": ("token", "head"), "block_table": ("sequence", "entry"), "seq_lens": ("sequence",)},
    },
    tile={"token": 1},
    cases=(
        *in_each_dtype("decode", usual_but(SPACE), BF16, FP32, every_check=True),
        *in_each_dtype("every-option", usual_but(SPACE, **_EVERY_OPTION), FP32, BF16),
        *in_each_dtype("llama-heads", usual_but(SPACE, D=128, B=2, H=8, group=4), *DTYPES),
        *in_each_dtype("wide-group", usual_but(SPACE, D=32, B=2, H=2, group=20), FP16),
        *in_each_dtype("deepseek-mla", usual_but(SPACE, **_DEEPSEEK), BF16, optional=True),
        *in_each_dtype("gpt-oss", usual_but(SPACE, **_GPT_OSS), BF16),
        *in_each_dtype("only-its-own-token", usual_but(SPACE, window=True, left=0), FP32),
        *in_each_dtype("chunked-prefill", usual_but(SPACE, **_PREFILL), BF16),
        # A tile's first keys are masked for its last queries, whose running maximum then stays -inf.
        *in_each_dtype("prefill-in-a-window", usual_but(SPACE, window=True, left=20, **_PREFILL), FP16),
        # A kernel splits the long sequence over programs. Most of the short one's parts are then empty.
        *in_each_dtype("long-and-short", usual_but(SPACE, S=4200, **_ONE_HEAD), FP16),
        *in_each_dtype("long-with-sinks", usual_but(SPACE, S=1100, sinks=True, **_ONE_HEAD), FP32),
        *in_each_dtype("pages-of-256", usual_but(SPACE, S=600, page=256, **_ONE_HEAD), FP32),
        *in_each_dtype("long-context", usual_but(SPACE, S=70000, D=128, B=2, H=1, group=4), gpu_gib=8),
        *in_each_dtype("many-sequences", usual_but(SPACE, S=17, B=2100, H=8, group=4), gpu_gib=16),
        past_32_bits(from_a_huge_cache, "page", PAGES_IN_USE, gpu_gib=12),
        SPACE,
    ),
)
