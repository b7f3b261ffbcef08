"""`moe_lora`."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch

import jax_ref
import torch_impl
from torch_impl.launch import forcing
from torch_impl.moe_lora.forward import TILINGS

from ..op import EXTRA_CHECKS, Benchmark, Case, Draw, Groups, Inputs, Op, Stages
from . import plain
from .moe_bench import GROUPED_MM, work
from .moe_replay import REPLAY
from .moe_shards import WEIGHTS
from .naming import BF16, DTYPES, FP16, FP32, named


@dataclass(frozen=True)
class MoeInputs:
    """Calling it with a Draw gives the arguments of `moe_lora`.

    Every factor keeps its input's size, and B is divided by alpha / r, so LoRA is as large as the base product in each
    projection. At the usual test scales it would be a thousandth of it, and a kernel could leave it out unseen.
    """

    T: int
    E: int
    H: int
    I: int
    k: int
    r: int
    routing: str = "top-k"  # or "hostile": skipped and repeated ids, and an idle expert; or "last": one expert only
    lora_alpha: float = 32.0
    zero_b: bool = False  # as at the start of training
    outlier: bool = False  # token 0 is 30 times the others, so a tail row that reads it shows
    shard: bool = False  # strided halves of a fused gate-up tensor, cut to one of two tensor-parallel ranks
    up_transposed: bool = False  # up's three weights lie in memory the other way round from gate's

    def __call__(self, draw: Draw) -> Inputs:
        x = draw.normal(self.T, self.H)
        if self.outlier:
            x[0] *= 30
        inputs = {"input_data": x, "expert_ids": self._ids(draw)}
        inputs["weights"] = draw.uniform(self.T, self.k, low=0.2, dtype=FP32 if self.routing == "top-k" else None)
        sizes = {"expert": self.E, "hidden": self.H, "intermediate": self.I * (2 if self.shard else 1), "rank": self.r}
        for name, axes in WEIGHTS.items():
            shape = [sizes[axis] for axis in axes]
            gain = (0 if self.zero_b else self.r / self.lora_alpha) if name.endswith("_b") else 1
            inputs[name] = draw.normal(*shape, std=gain * shape[2] ** -0.5)
        if self.up_transposed:
            inputs |= {name: x.mT.contiguous().mT for name, x in inputs.items() if name.startswith("up")}
        if self.shard:
            inputs["gate_proj"], inputs["up_proj"] = torch.cat([inputs["gate_proj"], inputs["up_proj"]], 1).chunk(2, 1)
            inputs = torch_impl.shard_moe_lora(inputs, 1, 2)
        return inputs | {"lora_alpha": self.lora_alpha}

    def _ids(self, draw: Draw) -> torch.Tensor:
        if self.routing == "top-k":
            return draw.uniform(self.T, self.E, dtype=FP32).topk(self.k).indices
        if self.routing == "last":
            return torch.full((self.T, self.k), self.E - 1)
        ids = draw.integers(self.T, self.k, low=-1, high=self.E + 1, dtype=torch.int32)
        ids[ids == 1] = 0
        ids[1], ids[2], ids[3, 0], ids[4, 0] = -1, self.E - 1, -7, self.E + 100
        return ids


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
