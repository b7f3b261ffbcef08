"""What the two ops on a paged cache [pages, page size, heads, channels] have in common."""

import torch
from torch import Tensor

from ...declare import Draw, Inputs
from ..naming import FP32
from .binding import Spelling, derived

FP8 = torch.float8_e4m3fn
LARGEST_FP8 = torch.finfo(FP8).max
CACHE_AXES = ("page", "place", "head", "channel")
PAGE_SIZES = (16, 1, 48, 64, 5, 32, 256)
LAYOUTS = ("interleaved", "heads-first")
# A cache past 2^31 elements has so many pages of 16 tokens, with 8 heads of 128. Only the last few are in use.
HUGE_PAGES, HUGE_PAGE, PAGES_IN_USE = 2**17 + 64, (16, 8, 128), 64


def is_unusual_page(size: int) -> bool:
    """Whether a kernel may raise on it. Many need a page to be a tile."""
    return size < 16 or size.bit_count() > 1


def laid_out(keys: Tensor, values: Tensor, regime: str) -> tuple[Tensor, ...]:
    """The two caches, which keep their shapes, in the memory layout that the regime names."""
    if regime == "interleaved":  # Each page has its keys and then its values.
        return torch.stack([keys, values], 1).unbind(1)
    if regime == "heads-first":
        return tuple(x.transpose(1, 2).contiguous().transpose(1, 2) for x in (keys, values))
    return keys, values


def scale_for(draw: Draw, x: Tensor) -> Tensor:
    """A scale that is no power of two, under which all of x fits into fp8."""
    largest = x.float().nan_to_num(0, 0, 0).abs().max()
    return largest * draw.uniform(low=1.1, high=3, dtype=FP32) / LARGEST_FP8


def spellings_of_a_cache(cache: str) -> tuple[Spelling, ...]:
    """The parameters that describe a cache. `cache` is the op's name for that of the keys."""

    def scale(name: str, *others: str) -> Spelling:
        def given_or_one(arguments: Inputs) -> object:
            return arguments[cache].new_ones((), dtype=FP32) if arguments[name] is None else arguments[name]

        return Spelling((name, *others), given_or_one, (name,))

    return (
        scale("k_scale", "key_scale"),
        scale("v_scale", "value_scale"),
        derived("kv_cache_dtype", value=lambda arguments: "fp8" if arguments[cache].dtype is FP8 else "auto"),
        derived("page_size", value=lambda arguments: arguments[cache].shape[1]),
        # With a default, this is more likely the size of a tile.
        Spelling(("block_size",), lambda arguments: arguments[cache].shape[1]),
        derived("num_kv_heads", value=lambda arguments: arguments[cache].shape[2]),
    )
