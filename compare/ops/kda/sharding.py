"""`kda_chunk` under context parallelism."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import torch_impl

from ...declare import Case, Draw, Inputs, Sharding
from ...declare.sharding import PARTIAL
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
        last = part // 3 if ranks > 1 else 0
        return (part - 1, 0, total - part + 1 - last, last)
    # One ends with the first rank, and each later rank both ends a sequence and starts one.
    inner = [part, *(rank * part + part // 2 for rank in range(1, ranks))]
    return tuple(end - start for start, end in zip([0, *inner], [*inner, total], strict=True))


def _case(layout: str, dtype: torch.dtype, part: KdaInputs, quick: bool = False, gpu_gib: float = 0) -> Case:
    """`part` has one rank's tokens. Only a slow decay, as in `bend`, lets a state get across a whole rank."""

    def inputs(draw: Draw) -> Inputs:
        lengths = _lengths(layout, part.T, draw.ranks)
        return dataclasses.replace(part, T=sum(lengths), lengths=lengths, state=False)(draw)

    name = named(f"{layout}-{part.regime}-T{part.T}", dtype)
    return Case(name, inputs, dtype, quick, ("determinism",), gpu_gib=gpu_gib)


CONTEXT_PARALLEL = Sharding(
    dict.fromkeys(("q", "k", "v", "g", "beta", "o"), "token") | dict.fromkeys(("dA_log", "ddt_bias"), PARTIAL),
    name="cp",
    adapt=with_context,
    ranks=(2, 3, 4),
    default_for=torch_impl.chunk_kda,
    cases=(
        _case("crossing", FP32, KdaInputs("bend", 9, 1, 16, 24, group=2), quick=True),
        _case("edges", BF16, KdaInputs("model", 20, 2, 16, 16, v_first=True), quick=True),
        # With fewer heads, dA_log is mostly noise on repeated keys.
        _case("one", BF16, KdaInputs("repeated", 70, 4, 128, 128, group=2)),
        _case("crossing", FP16, KdaInputs("plain", 35, 2, 60, 40)),
        _case("one", BF16, KdaInputs("steep", 3, 1, 16, 16)),
        _case("crossing", BF16, KdaInputs("model", 2048, 4, 128, 128), gpu_gib=6),
    ),
)
