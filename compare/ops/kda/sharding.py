"""`kda_chunk` under context parallelism."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import torch_impl

from ...op import Case, Draw, Inputs, Sharding
from ...op.sharding import PARTIAL
from ..naming import BF16, FP16, FP32, named
from .inputs import KdaInputs


def _on_a_part(kernel: Callable[..., Any], *tokens: Tensor, cu_seqlens: Tensor, **options: Any) -> Any:
    return kernel(*tokens, cp_context=torch_impl.build_cp_context(cu_seqlens), **options)


def with_context(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_on_a_part, kernel)


def _lengths(layout: str, part: int, ranks: int) -> tuple[int, ...]:
    total = part * ranks
    if layout == "one":
        return (total,)
    if layout == "crossing":  # One sequence has a single token on the first rank, and goes on to the last.
        return (part - 1, 0, total - part + 1 - part // 3, part // 3)
    # One ends with the first rank, and each later rank both ends a sequence and starts one.
    inner = [part, *(rank * part + part // 2 for rank in range(1, ranks))]
    return tuple(end - start for start, end in zip([0, *inner], [*inner, total], strict=True))


def _case(layout: str, regime: str, dtype: torch.dtype, part: int, *sizes: int, **options: Any) -> Case:
    """`part` is a rank's count of tokens. Only a slow decay, as in `repeated`, lets a state get across a whole rank."""
    fields = {"quick": False} | {name: options.pop(name) for name in ("quick", "gpu_gib") if name in options}

    def inputs(draw: Draw) -> Inputs:
        lengths = _lengths(layout, part, draw.ranks)
        return KdaInputs(regime, sum(lengths), *sizes, lengths=lengths, state=False, **options)(draw)  # type: ignore[misc]

    return Case(named(f"{layout}-{regime}-K{sizes[1]}", dtype), inputs, dtype, checks=("determinism",), **fields)


CONTEXT_PARALLEL = Sharding(
    dict.fromkeys(("q", "k", "v", "g", "beta", "o"), "token") | dict.fromkeys(("dA_log", "ddt_bias"), PARTIAL),
    name="cp",
    adapt=with_context,
    ranks=(2, 3, 4),
    default_for=torch_impl.chunk_kda,
    cases=(
        _case("crossing", "bend", FP32, 9, 1, 16, 24, group=2, quick=True),
        _case("edges", "model", BF16, 20, 2, 16, 16, v_first=True, quick=True),
        _case("one", "repeated", BF16, 70, 1, 128, 128),
        _case("crossing", "plain", FP16, 35, 2, 60, 40),
        _case("one", "steep", BF16, 3, 1, 16, 16),
        _case("crossing", "model", BF16, 2048, 4, 128, 128, gpu_gib=6),
    ),
)
