"""`moe_lora`."""

import dataclasses
import functools
from typing import Any

import torch

import jax_ref
import torch_impl
from torch_impl.launch import forcing
from torch_impl.moe_lora.forward import TILINGS

from ...op import EXTRA_CHECKS, Benchmark, Case, Groups, Op, Stages
from ..naming import BF16, DTYPES, FP16, FP32, named
from . import plain
from .bench import GROUPED_MM, work
from .inputs import MoeInputs
from .replay import REPLAY
from .shards import WEIGHTS


def _case(name: str, dtype: torch.dtype, inputs: MoeInputs, *checks: str, quick: bool = False, **options: Any) -> Case:
    return Case(named(name, dtype, options.get("tf32", False)), inputs, dtype, quick, checks, **options)


_but = dataclasses.replace
_SMALL = MoeInputs(T=37, E=5, H=136, I=72, k=3, r=5)
_MEDIUM = MoeInputs(T=301, E=8, H=328, I=200, k=2, r=16)
_REAL = {
    "deepseek-v2-lite": MoeInputs(T=0, E=64, H=2048, I=1408, k=6, r=8),
    "qwen3-30b-a3b": MoeInputs(T=0, E=128, H=2048, I=768, k=8, r=8, lora_alpha=16.0),
}

MOE_LORA = Op(
    name="moe_lora",
    summary="A mixture of experts with LoRA on gate, up and down: the forward",
    kernel=torch_impl.moe_lora,
    reference=jax_ref.moe_lora,
    axes={
        **WEIGHTS,
        **dict.fromkeys(("input_data", "y"), ("token", "hidden")),
        **dict.fromkeys(("expert_ids", "weights"), ("token", "slot")),
        **dict.fromkeys(("gate", "up", "hidden"), ("token", "slot", "intermediate")),
        "down": ("token", "slot", "hidden"),
    },
    narrow=tuple(WEIGHTS),
    tile={"token": 1},  # Neighbouring tokens go to different experts.
    stages=Stages(
        order={"gate": ("gate",), "up": ("up",), "activation": ("hidden",), "down": ("down",), "combine": ("y",)},
        reference=jax_ref.moe_lora_stages,
        trace=torch_impl.moe_lora_stages,
    ),
    groups=Groups("expert", labels="expert_ids", axis="expert"),
    configs=[functools.partial(forcing, row) for row in range(len(TILINGS))],
    replay=REPLAY,
    strict=True,
    plain=plain.moe_lora,
    benchmarks=[
        Benchmark(_case(f"{model}-T{T}", BF16, _but(shape, T=T), gpu_gib=12), work, [GROUPED_MM])
        for model, shape in _REAL.items()
        for T in (16, 512, 4096, 16384)
    ],
    cases=(
        _case("hostile-ids", BF16, _but(_SMALL, routing="hostile"), *EXTRA_CHECKS, quick=True),
        _case("outlier-shard", FP32, _but(_SMALL, outlier=True, shard=True), "configs", quick=True),
        _case("one-expert", FP16, _but(_SMALL, routing="last", T=47, H=256, I=128), quick=True),
        _case("zero-b", BF16, _but(_SMALL, zero_b=True), quick=True),
        _case("large-alpha-wide", FP16, MoeInputs(5, 2, 520, 16, 1, 2, lora_alpha=1e5, up_transposed=True), quick=True),
        _case("no-tokens", BF16, _but(_SMALL, T=0)),
        *(_case("hostile-T301", dtype, _but(_MEDIUM, routing="hostile"), *EXTRA_CHECKS) for dtype in DTYPES),
        _case("hostile-T301", FP32, _but(_MEDIUM, routing="hostile"), tf32=True),
        _case("outlier-shard-T301", BF16, _but(_MEDIUM, outlier=True, shard=True), "stages"),
        _case("one-expert-T1500", BF16, _but(_MEDIUM, routing="last", T=1500, k=3)),
        *(_case(f"rank{r}", BF16, _but(_MEDIUM, r=r), "configs") for r in (1, 24, 64, 128)),
        _case("rank128", FP32, _but(_MEDIUM, r=128)),
        _case("odd-sizes", BF16, MoeInputs(T=50, E=3, H=77, I=45, k=1, r=3), "configs"),
        *(
            _case(f"{model}-T{T}", BF16, _but(shape, T=T), *checks, gpu_gib=gib)
            for model, shape in _REAL.items()
            for T, gib, checks in (
                (1, 6, ()),
                (48, 7, ("stages", "configs")),
                (4096, 8, ("determinism",)),
                (16384, 12, ()),
            )
        ),
        *(
            _case("deepseek-v2-lite-T48", dtype, _but(_REAL["deepseek-v2-lite"], T=48), gpu_gib=11)
            for dtype in (FP16, FP32)
        ),
        _case("stack-past-2^31", BF16, MoeInputs(T=20, E=257, H=4096, I=2048, k=2, r=8, routing="last"), gpu_gib=54),
        _case(
            "tokens-past-2^31",
            BF16,
            MoeInputs(T=2**22 + 99, E=4, H=512, I=512, k=1, r=8),
            gpu_gib=20,
            window={"token": slice(-256, None)},
        ),
    ),
)
