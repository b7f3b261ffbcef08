"""The cases of `moe_lora`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ...declare import EXTRA_CHECKS, Case, Draw, Inputs
from ..naming import BF16, DTYPES, FP16, FP32, named
from .inputs import MODELS, MoeInputs, cancelling_slots
from .shards import BASE


def _case(
    name: str, dtype: torch.dtype, inputs: Callable[[Draw], Inputs], *checks: str, quick: bool = False, **options: Any
) -> Case:
    return Case(named(name, dtype, options.get("tf32", False)), inputs, dtype, quick, checks, **options)


_but = dataclasses.replace
_SMALL = MoeInputs(T=37, E=5, H=136, I=72, k=3, r=5)
_MEDIUM = MoeInputs(T=301, E=8, H=328, I=200, k=2, r=16)
_HOSTILE = _but(_MEDIUM, routing="hostile")
_REAL = {name: MODELS[name] for name in ("deepseek-v2-lite", "qwen3-30b-a3b")}
_FORWARD: dict[str, Any] = {"gradients": False}

_QUICK = (
    _case("hostile-ids", BF16, _but(_SMALL, routing="hostile"), *EXTRA_CHECKS, quick=True),
    _case("outlier-shard", FP32, _but(_SMALL, outlier=True, shard=True), "configs", quick=True),
    _case("one-expert", FP16, _but(_SMALL, routing="last", T=47, H=256, I=128), quick=True),
    _case("zero-b", BF16, _but(_SMALL, zero_b=True), quick=True, frozen=BASE),
    _case(
        "large-alpha-wide",
        FP16,
        MoeInputs(5, 2, 520, 16, 1, 2, lora_alpha=1e5, up_transposed=True),
        quick=True,
        **_FORWARD,
    ),
    # As on one rank under expert parallelism. The pairs are enough to give the routing's programs several blocks each.
    _case("mostly-skipped", BF16, MoeInputs(2070, 3, 16, 16, 8, 2, routing="sparse"), quick=True, **_FORWARD),
    # One expert has 17 rows of tiles, two across. Those make two bands, of which the last is shorter.
    _case("two-bands", FP32, MoeInputs(520, 2, 72, 16, 2, 2, routing="last"), quick=True, **_FORWARD),
)

# fp16 ends at 65,504. In each of these a value on the way passes that, and the results are far below it.
_TINY = MoeInputs(T=19, E=3, H=40, I=24, k=2, r=4)
_LARGE_DOWN = {"input_data": 8, "down_proj": 8192, "weights": 2**-10}
_LARGE_HIDDEN = {"input_data": 512, "weights": 2**-12}
_LARGE_ALL = {"input_data": 64, "gate_proj": 2048, "up_lora_a": 2048, "up_lora_b": 2**-11, "down_proj": 2**-6}
_LARGE_ALL |= {"down_lora_a": 2**-3, "down_lora_b": 2**-3, "weights": 2**-7}
_LARGE_GRADIENTS = {"down_proj": 2**15, "up_proj": 2**-8, "up_lora_a": 2**-8, "weights": 4}
_TRAINED = _but(_TINY, r=(0, 4, 4), fp32_adapters=True)
_PARTLY: dict[str, Any] = {"quick": True, "optional": True, "frozen": BASE}
_OVERFLOW = (
    _case("down-overflows", FP16, _but(_TINY, gains=_LARGE_DOWN), quick=True, **_FORWARD),
    _case("hidden-overflows", FP16, _but(_TINY, gains=_LARGE_HIDDEN), **_FORWARD),
    _case("slots-cancel", FP16, cancelling_slots, **_FORWARD),
    _case("all-overflow", FP16, _but(_TRAINED, I=264, gains=_LARGE_ALL), "configs", **_PARTLY),
    _case("gradients-overflow", FP16, _but(_TRAINED, r=(0, 20, 20), gains=_LARGE_GRADIENTS), **_PARTLY),
)

# Not every kernel takes None for an adapter, or three alphas. One that has a single rank raises on either.
_AS_IN_PEFT = _but(_SMALL, T=90, E=3, H=272, I=272, routing="hostile", r=(20, 0, 3), fp32_adapters=True, peft=True)
_ADAPTERS = (
    _case("own-ranks-fp32-adapters", BF16, _AS_IN_PEFT, "configs", **_PARTLY),
    _case(
        "own-alphas-unread-nan",
        FP32,
        _but(_TINY, T=9, E=20, routing="hostile", I=136, r=(2, 40, 7), lora_alpha=(8.0, 5.0, 64.0), unread_nan=True),
        quick=True,
        optional=True,
        frozen=("input_data", "gate_proj", "up_lora_b"),
    ),
    _case("no-adapters", BF16, _but(_HOSTILE, H=320, I=256, r=0), optional=True),
)

# On a GPU, a case with gradients takes three times as long to compile, so each kind of kernel gets them once.
_ALIGNED = _but(_HOSTILE, H=320, I=272, r=(8, 64, 16), lora_alpha=(8.0, 32.0, 16.0))  # On Hopper these take wgmma.
_SIZES = (
    _case("no-tokens", BF16, _but(_SMALL, T=0)),
    *(_case("hostile-T301", dtype, _HOSTILE, *EXTRA_CHECKS, **_FORWARD) for dtype in DTYPES),
    _case("hostile-T301", FP32, _HOSTILE, tf32=True),
    _case("hostile-T120", BF16, _but(_SMALL, routing="hostile", T=120), *EXTRA_CHECKS),  # rows enough for the CUDA path
    _case("outlier-shard-T301", BF16, _but(_MEDIUM, outlier=True, shard=True), "stages", **_FORWARD),
    _case("one-expert-T1500", BF16, _but(_MEDIUM, routing="last", T=1500, k=3)),
    *(
        _case(f"rank{r}", BF16, _but(_MEDIUM, r=r), "configs", gradients=r in (1, 128), frozen=BASE)
        for r in (1, 24, 64, 128)
    ),
    _case("rank128", FP32, _but(_MEDIUM, r=128), **_FORWARD),
    _case("odd-sizes", BF16, MoeInputs(T=50, E=3, H=77, I=45, k=1, r=3), "configs"),
    *(_case("aligned", dtype, _ALIGNED, "configs", optional=True) for dtype in (BF16, FP16)),
)

# A real layer's base stays frozen: in fp64, with their budgets, its gradients would take 30 GiB.
_LENGTHS = ((1, 6, ()), (48, 7, ("stages", "configs")), (4096, 10, ("determinism", "configs")), (16384, 12, ()))
_LARGE = (
    *(
        _case(f"{model}-T{T}", BF16, _but(shape, T=T), *checks, gpu_gib=gib, gradients=T == 4096, frozen=BASE)
        for model, shape in _REAL.items()
        for T, gib, checks in _LENGTHS
    ),
    *(
        _case("deepseek-v2-lite-T48", dtype, _but(_REAL["deepseek-v2-lite"], T=48), gpu_gib=11, **_FORWARD)
        for dtype in (FP16, FP32)
    ),
    _case(
        "stack-past-2^31",
        BF16,
        MoeInputs(T=20, E=257, H=4096, I=2048, k=2, r=8, routing="last"),
        gpu_gib=55,
        **_FORWARD,
    ),
    _case(
        "tokens-past-2^31",
        BF16,
        MoeInputs(T=2**22 + 99, E=4, H=512, I=512, k=1, r=8),
        gpu_gib=20,
        window={"token": slice(-256, None)},
        **_FORWARD,
    ),
)
CASES = (*_QUICK, *_OVERFLOW, *_ADAPTERS, *_SIZES, *_LARGE)
