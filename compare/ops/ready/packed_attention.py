"""`packed_attention`, with the signature of flash-attention's `flash_attn_varlen_func`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from jax_ref import serving_attention as reference

from ...declare import Draw, Inputs, Kernel, Space
from ...declare.case import Choice
from ..naming import BF16, DTYPES, FP16, FP32
from .attending import (
    KEY_HEADS,
    NO_WINDOW,
    SCORE_REGIMES,
    Attend,
    by_torch,
    call_for_output,
    seen_by,
    spellings_of_attention,
    unfused,
)
from .binding import Binding, Spelling, argument, derived
from .declaring import in_each_dtype, past_32_bits, ready_with
from .drawing import (
    EXTREMES,
    HEADS,
    OFF_OR_ON,
    ROWS,
    no_backward_at_extremes,
    queries_and_keys,
    shuffled,
    side_by_side,
    unusual,
    usual_but,
    values,
)
from .signatures import SPELLINGS, names_of

_CAUSAL = ("is_causal", *SPELLINGS["is_causal"])
_BOTH_BOUNDS, _MAXIMA = ("cu_seqlens_q", "cu_seqlens_k"), ("max_seqlen_q", "max_seqlen_k")


def _is_self_attention(arguments: Inputs) -> bool:
    return arguments["cu_seqlens_q"] is arguments["cu_seqlens_k"]


def _of_both(*names: str, value: Callable[[Tensor], Tensor]) -> Spelling:
    """A kernel that has one table for the queries and the keys can only do self-attention."""
    return Spelling(names, lambda arguments: value(arguments["cu_seqlens_q"]), _BOTH_BOUNDS, _is_self_attention)


def _causal_as_a_window(arguments: Inputs) -> tuple[int, int]:
    left, right = arguments["window_size"]
    return left, 0 if arguments["causal"] else right


_SPELLINGS = (
    argument("k", "key"),
    argument("v", "value"),
    argument("cu_seqlens_q", "cu_seq_q", "cu_seq_lens_q", "cu_q", "qo_indptr"),
    argument("cu_seqlens_k", "cu_seqlens_kv", "cu_seq_k", "cu_seq_lens_k", "cu_k", "kv_indptr"),
    argument("max_seqlen_q", "max_q"),
    argument("max_seqlen_k", "max_seqlen_kv", "max_k"),
    _of_both("cu_seqlens", "cu_seq_lens", value=lambda bounds: bounds),
    _of_both("b_start_loc", value=lambda bounds: bounds[:-1]),
    _of_both("b_seq_len", value=lambda bounds: bounds.diff()),
    Spelling(("max_seqlen", "max_seq_len", "max_input_len"), lambda arguments: arguments["max_seqlen_k"], _MAXIMA),
    Spelling(_CAUSAL, lambda arguments: arguments["causal"], ("causal",), overrides=True),
    argument("bottom_right", "bottom_right_diagonal", "causal_bottom_right", overrides=True),
    derived("enable_gqa", value=lambda arguments: arguments["q"].shape[1] != arguments["k"].shape[1]),
    *spellings_of_attention(lambda arguments: arguments["causal"]),
)
# torch's `varlen_attn` has no flag for it.
_CAUSAL_AS_A_WINDOW = Spelling(("window_size",), _causal_as_a_window, ("window_size", "causal"))


def _adapt(kernel: Kernel) -> Kernel:
    has_a_flag = not set(_CAUSAL).isdisjoint(names_of(kernel))
    spellings = _SPELLINGS if has_a_flag else (_CAUSAL_AS_A_WINDOW, *_SPELLINGS)
    binding = Binding(kernel, reference.packed_attention, spellings, hints=_MAXIMA)

    def run(given: Inputs) -> object:
        returned = call_for_output(binding, given, given["v"].shape[-1])
        return returned[0] if isinstance(returned, tuple) else returned  # Some also return the logsumexp.

    return binding.as_kernel(run)


def _each_sequence(
    attend: Attend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    bottom_right: bool = True,
) -> Tensor:
    queries, keys = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    outputs = [
        attend(*own, seen_by(own[0], own[1], causal, window_size, bottom_right), softmax_scale, softcap)[0]
        for own in zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    ]
    return torch.cat(outputs)


_SEQUENCES = 6
_MORE_KEYS = (64, 0, 37, 1, 20, 5)  # than queries, as after a cached prefix
_TILE_EDGES = (32, 48, 49, 64, 128)


def _lengths(draw: Draw, T: int, regime: str) -> list[int]:
    """Every regime has the same count and sum of lengths, so that all share their compiled code. None is over T."""
    others = min(_SEQUENCES - 1, T)
    if regime == "empty" and others == _SEQUENCES - 1:
        return [0, T // 3, T, 0, T - T // 3, 0]
    if regime == "one-token":
        cuts = list(range(1, others))
    elif regime == "tile-edges":
        cuts = [min(cut, T) for cut in _TILE_EDGES[: others - 1]]
    else:
        cuts = sorted((shuffled(draw, T - 1)[: others - 1] + 1).tolist())
    lengths = [T, *(end - start for start, end in itertools.pairwise([0, *cuts, T]))]
    if regime == "loose-maximum":  # A captured graph is told only an upper bound.
        shortest = lengths.index(min(lengths))
        lengths[0] -= T // 3
        lengths[shortest] += T // 3
    return [lengths[i] for i in shuffled(draw, len(lengths))]


def _bounds(lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def _inputs(draw: Draw, T: int, D: int, H: int, group: int, keys: str, regime: str, **choice: Any) -> Inputs:
    of_queries = _lengths(draw, T, regime)
    of_keys = {
        "same": of_queries,
        "more": [n + more for n, more in zip(of_queries, _MORE_KEYS, strict=False)],
        "more-or-fewer": [*of_queries[1:], of_queries[0]],  # The totals are equal, though no sequence's need be.
    }[keys]
    pairs = [
        queries_and_keys(draw, regime, (1, H * group, queries, D), (1, H, count, D))
        for queries, count in zip(of_queries, of_keys, strict=True)
    ]
    q, k = (torch.cat(parts, 2)[0].transpose(0, 1).contiguous() for parts in zip(*pairs, strict=True))
    v = values(draw, regime, len(k), H, choice.get("value_size", D))
    if regime == "fused-qkv" and len(q) == len(k):
        q, k, v = side_by_side(q, k, v)
    elif regime == "fused-qkv":
        k, v = side_by_side(k, v)
    inputs: Inputs = {"q": q, "k": k, "v": v, "cu_seqlens_q": _bounds(of_queries)}
    inputs["cu_seqlens_k"] = inputs["cu_seqlens_q"] if keys == "same" else _bounds(of_keys)
    inputs |= {"max_seqlen_q": T, "max_seqlen_k": T + max(_MORE_KEYS) if keys == "more" else T}
    if choice["window"]:
        inputs["window_size"] = (choice.get("left", T // 3), 0 if choice["causal"] else 2)
    return inputs | unusual(choice, softmax_scale=None, causal=False, softcap=0.0, bottom_right=True)


def _allows(choice: Choice) -> bool:
    if choice["regime"] in EXTREMES and choice["window"]:  # A window may hold no winner.
        return False
    if choice["regime"] in ("all-scores-low", *EXTREMES) and choice["softcap"]:  # All scores would be equal.
        return False
    has_two_corners = choice["keys"] != "same" and (choice["causal"] or choice["window"])
    return choice["bottom_right"] or has_two_corners


_LENGTH_REGIMES = ("empty", "one-token", "tile-edges", "loose-maximum")
_SPACE = Space(
    _inputs,
    sizes={"T": (70, 33, *ROWS[3:-1], 1, 256), "D": HEADS, "H": KEY_HEADS},
    options={
        "causal": OFF_OR_ON[::-1],
        "keys": ("same", "more-or-fewer", "more"),
        "group": (1, 2),
        "softmax_scale": (None, 0.3),
        "window": OFF_OR_ON,
        "softcap": (0.0, 2.0),
        "bottom_right": OFF_OR_ON[::-1],
    },
    regimes={"regime": (*SCORE_REGIMES, *_LENGTH_REGIMES, "fused-qkv")},
    allows=_allows,
    fields=no_backward_at_extremes,
)


def _huge_pack(draw: Draw, sequences: int = 4097) -> Inputs:
    T = 128
    bounds = torch.arange(sequences + 1, dtype=torch.int32) * T
    inputs: Inputs = {name: draw.normal(sequences * T, 32, 128) for name in "qkv"}
    return inputs | dict.fromkeys(_BOTH_BOUNDS, bounds) | dict.fromkeys(_MAXIMA, T) | {"causal": True}


def _recomputed(*args: object) -> tuple[Tensor, Tensor | None]:
    """`unfused`, which keeps nothing for the backward. The case past 2^31 would not fit otherwise."""
    return checkpoint(unfused, *args, use_reentrant=False)


PACKED_ATTENTION = ready_with(
    _adapt,
    "packed_attention",
    functools.partial(_each_sequence, by_torch),
    functools.partial(_each_sequence, _recomputed),
    summary="packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, ...), as flash_attn_varlen_func",
    reference=reference.packed_attention,
    kernel_form=reference.packed_attention_that_recomputes,
    axes=dict.fromkeys(("q", "k", "v", "y"), ("token", "head", "channel")),
    differentiable=("q", "k", "v"),
    cases=(
        *in_each_dtype("empty-sequences", usual_but(_SPACE, regime="empty"), BF16, FP32),
        *in_each_dtype("any-call", usual_but(_SPACE, T=33, regime="fused-qkv"), BF16, every_check=True),
        *in_each_dtype("bottom-right", usual_but(_SPACE, keys="more-or-fewer"), BF16, FP32),
        *in_each_dtype("no-queries-or-no-keys", usual_but(_SPACE, keys="more-or-fewer", regime="empty"), BF16),
        *in_each_dtype("shifted-window", usual_but(_SPACE, keys="more-or-fewer", causal=False, window=True), FP16),
        *in_each_dtype("top-left", usual_but(_SPACE, keys="more-or-fewer", bottom_right=False), BF16),
        *in_each_dtype("groups-of-3", usual_but(_SPACE, T=33, D=32, group=3), BF16),
        *in_each_dtype("heads-of-128", usual_but(_SPACE, D=128, H=1, group=2), *DTYPES),
        # Whole blocks of keys are masked before the first that a late query sees, and after the last.
        *in_each_dtype("narrow-window", usual_but(_SPACE, T=330, D=32, H=1, causal=False, window=True, left=20), FP16),
        *in_each_dtype("mla-prefill", usual_but(_SPACE, D=192, value_size=128), optional=True),
        *in_each_dtype("long", usual_but(_SPACE, T=2048, D=128, H=1, group=2), gpu_gib=12),
        past_32_bits(_huge_pack, "token", 128, gpu_gib=64),
        _SPACE,
    ),
)
