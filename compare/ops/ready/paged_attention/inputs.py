"""The inputs of `paged_attention`. Its regimes differ only in values, and so they share their compiled code."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ....declare import Draw, Inputs, Space
from ....declare.case import Choice
from ..attending import KEY_HEADS, SCORE_REGIMES
from ..caches import FP8, HUGE_PAGE, HUGE_PAGES, LAYOUTS, PAGE_SIZES, PAGES_IN_USE, is_unusual_page, laid_out, scale_for
from ..drawing import EXTREMES, HEADS, OFF_OR_ON, queries_and_keys, shuffled, side_by_side, unusual, values

# The queries of one sequence after another. Only listed cases have the last, which fills several tiles.
_QUERY_COUNTS = {"one": (1,), "several": (3,), "ragged": (19, 1, 0, 2, 5), "prefill": (140, 1, 37)}
_STALE_VALUE = 50.0  # what an earlier request has left in the cache


def _query_counts(B: int, S: int, queries: str) -> list[int]:
    return [min(n, S) for n in itertools.islice(itertools.cycle(_QUERY_COUNTS[queries]), B)]


def _key_counts(draw: Draw, query_counts: list[int], S: int, page: int, regime: str) -> list[int]:
    """One sequence has S keys, one has no more than its queries, and the others have any count between."""
    counts = draw.integers(len(query_counts), low=1, high=S + 1).tolist()
    if regime == "page-edges":
        counts = [min(S, max(page, n // page * page) + i % 2) for i, n in enumerate(counts)]
    longest, *others = shuffled(draw, len(counts)).tolist()
    counts[longest] = max(S // page * page, min(S, page)) if regime == "page-edges" else S
    if others and regime != "page-edges":
        counts[others[0]] = 1
    counts = [max(n, least) for n, least in zip(counts, query_counts, strict=True)]
    if regime == "empty":  # A batch is padded to the size of a captured graph.
        without_queries = [i for i, n in enumerate(query_counts) if not n]
        for i in without_queries or others[:2]:
            counts[i] = 0
    return counts


def _table(draw: Draw, counts: list[int], S: int, page: int, regime: str) -> Tensor:
    """The table is wider than any sequence needs. Each entry names a page of its own, unless a prefix is shared."""
    width = -(-S // page) + 1
    table = shuffled(draw, len(counts) * width).view(len(counts), width)
    if regime == "shared-prefix":
        longest = counts.index(max(counts))
        for row, count in zip(table, counts, strict=True):
            row[: count // page] = table[longest, : count // page].clone()
    return table


def _cache(rows: Tensor, table: Tensor, counts: list[int], page: int, regime: str) -> Tensor:
    """Put each sequence's first rows [B, S, H, D] into its pages."""
    place = torch.arange(table.shape[1] * page)
    slots, ends = table[:, place // page] * page + place % page, torch.tensor(counts)[:, None]
    in_free_pages = math.nan if regime == "nan-in-free-pages" else _STALE_VALUE
    cache = rows.new_full((table.numel() * page, *rows.shape[2:]), in_free_pages)
    in_the_last_page = (place >= ends) & (place < -(-ends // page) * page)
    cache[slots[in_the_last_page]] = math.nan if regime == "nan-after-the-end" else _STALE_VALUE
    for own, own_rows, count in zip(slots, rows, counts, strict=True):
        cache[own[:count]] = own_rows[:count]
    return cache.unflatten(0, (-1, page))


def _quantised(draw: Draw, cache: Tensor) -> tuple[Tensor, Tensor]:
    scale = scale_for(draw, cache)
    return (cache.float() / scale).to(FP8), scale


def _inputs(draw: Draw, S: int, D: int, page: int, B: int, H: int, regime: str, **choice: Any) -> Inputs:
    heads, key_size = H * choice["group"], D
    if choice["mla"]:  # All heads share one latent, whose last channels only the scores use.
        H, key_size = 1, D + choice.get("rope_size", 16)
    query_counts = _query_counts(B, S, choice["queries"])
    counts = _key_counts(draw, query_counts, S, page, regime)
    q, k = queries_and_keys(draw, regime, (1, heads, sum(query_counts), key_size), (B, H, S, key_size))
    q, table = q[0].transpose(0, 1).contiguous(), _table(draw, counts, S, page, regime)
    k_cache = _cache(k.transpose(1, 2), table, counts, page, regime)
    v_cache = _cache(values(draw, regime, B, S, H, D), table, counts, page, regime)

    options = unusual(choice, softmax_scale=None, softcap=0.0, return_lse=False)
    if choice["fp8"]:
        (k_cache, options["k_scale"]), (v_cache, options["v_scale"]) = (_quantised(draw, x) for x in (k_cache, v_cache))
    if choice["mla"]:
        v_cache = k_cache[..., :D]
        if choice["fp8"]:
            options["v_scale"] = options["k_scale"]
    k_cache, v_cache = laid_out(k_cache, v_cache, regime)
    if regime == "interleaved":
        q, _ = side_by_side(q, q)
    if regime == "minus-one-in-the-table":
        table[torch.arange(table.shape[1]) * page >= torch.tensor(counts)[:, None]] = -1
    if choice["queries"] != "one":
        options["cu_seqlens_q"] = torch.tensor([0, *itertools.accumulate(query_counts)], dtype=torch.int32)
        options["max_seqlen_q"] = max(query_counts)
    if choice["window"]:
        options["window_size"] = (choice.get("left", S // 3), 0)
    if choice["sinks"]:
        options["sinks"] = draw.normal(heads, mean=2)
    inputs = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "block_table": table.int()}
    return inputs | {"seq_lens": torch.tensor(counts, dtype=torch.int32)} | options


def _allows(choice: Choice) -> bool:
    regime = choice["regime"]
    if regime in EXTREMES and any(choice[name] for name in ("window", "fp8", "mla", "sinks", "softcap")):
        return False  # Each of these would take away the one clear winner.
    if regime == "all-scores-low" and choice["sinks"]:  # The sinks would take everything.
        return False
    if regime in (*LAYOUTS, "offset") and choice["mla"]:  # These need a cache of values.
        return False
    return choice["B"] > 1 or regime not in ("empty", "shared-prefix")


_TABLE_REGIMES = ("empty", "page-edges", "shared-prefix", "minus-one-in-the-table")
SPACE = Space(
    _inputs,
    sizes={
        "S": (70, 33, 129, 1, 2, 15, 16, 17, 63, 64, 65, 128, 256, 257, 300),
        "D": HEADS,
        "page": PAGE_SIZES,
        "B": (4, 5, 1, 2, 9),
        "H": KEY_HEADS,
    },
    options={
        "group": (3, 1),
        "softmax_scale": (None, 0.3),
        "queries": ("one", "several", "ragged"),
        "window": OFF_OR_ON,
        "softcap": (0.0, 2.0),
        "sinks": OFF_OR_ON,
        "return_lse": OFF_OR_ON,
        "fp8": OFF_OR_ON,
        "mla": OFF_OR_ON,
    },
    regimes={"regime": (*SCORE_REGIMES, *_TABLE_REGIMES, "nan-in-free-pages", "nan-after-the-end", *LAYOUTS)},
    allows=_allows,
    fields=lambda choice: {"optional": choice["mla"] or is_unusual_page(choice["page"])},
)


def from_a_huge_cache(draw: Draw, pages: int = HUGE_PAGES) -> Inputs:
    page, H, D = HUGE_PAGE
    table = pages - 1 - torch.arange(PAGES_IN_USE, dtype=torch.int32).view(-1, 4).T.contiguous()
    inputs = {"q": draw.normal(4, 4 * H, D)} | {name: draw.normal(pages, *HUGE_PAGE) for name in ("k_cache", "v_cache")}
    return inputs | {"block_table": table, "seq_lens": torch.tensor([16 * page, 1, 77, 130], dtype=torch.int32)}
