"""MoE-LoRA inputs, with the routings and layouts that have broken real kernels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import torch_impl

from ...declare import Draw, Inputs
from ..naming import FP32
from .shards import PROJECTIONS, WEIGHTS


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
    r: int | tuple[int, int, int]  # or those of gate, up and down, where 0 is no adapter
    # Or "hostile": skipped and repeated ids, and an idle expert; "last": one expert only; "sparse": most are skipped;
    # "zipf": the nth expert is 1 / n times as likely as the first.
    routing: str = "top-k"
    lora_alpha: float | tuple[float, float, float] = 32.0
    zero_b: bool = False  # as at the start of training
    outlier: bool = False  # token 0 is 30 times the others, so a tail row that reads it shows
    shard: bool = False  # strided halves of a fused gate-up tensor, cut to one of two tensor-parallel ranks
    up_transposed: bool = False  # up's three weights lie in memory the other way round from gate's
    fp32_adapters: bool = False
    peft: bool = False  # each B has the expert as its innermost axis
    unread_nan: bool = False  # NaN in what hostile routing skips: a token, the skipped slots' weights, the idle expert
    gains: Mapping[str, float] = field(default_factory=dict)  # factors for the drawn tensors, by name

    def __call__(self, draw: Draw) -> Inputs:
        x = draw.normal(self.T, self.H)
        if self.outlier:
            x[0] *= 30
        inputs: Inputs = {"input_data": x, "expert_ids": self._ids(draw)}
        inputs["weights"] = draw.uniform(
            self.T, self.k, low=0.2, dtype=FP32 if self.routing in ("top-k", "zipf") else None
        )
        inputs |= {name: self._weight(draw, name) for name in WEIGHTS}
        inputs |= {name: (inputs[name].float() * gain).to(inputs[name].dtype) for name, gain in self.gains.items()}
        if self.unread_nan:
            x[1] = torch.nan
            inputs["weights"][(inputs["expert_ids"] < 0) | (inputs["expert_ids"] >= self.E)] = torch.nan
            for name in (name for name in WEIGHTS if inputs[name] is not None):
                inputs[name][1] = torch.nan
        if self.up_transposed:
            inputs |= {
                name: x.mT.contiguous().mT for name, x in inputs.items() if name.startswith("up") and x is not None
            }
        if self.shard:
            inputs["gate_proj"], inputs["up_proj"] = torch.cat([inputs["gate_proj"], inputs["up_proj"]], 1).chunk(2, 1)
            inputs = torch_impl.shard_moe_lora(inputs, 1, 2)
        return inputs | {"lora_alpha": self.lora_alpha}

    def _weight(self, draw: Draw, name: str) -> torch.Tensor | None:
        def own(setting: Any) -> Any:
            return setting[PROJECTIONS.index(name.split("_")[0])] if isinstance(setting, tuple) else setting

        r, is_factor, is_b = own(self.r), "lora" in name, name.endswith("_b")
        if is_factor and not r:
            return None
        sizes = {"expert": self.E, "hidden": self.H, "intermediate": self.I * (2 if self.shard else 1), "rank": r}
        shape = [sizes[axis] for axis in WEIGHTS[name]]
        gain = (0 if self.zero_b else r / own(self.lora_alpha)) if is_b else 1
        x = draw.normal(*shape, std=gain * shape[2] ** -0.5, dtype=FP32 if is_factor and self.fp32_adapters else None)
        return x.permute(1, 2, 0).contiguous().permute(2, 0, 1) if is_b and self.peft else x

    def _ids(self, draw: Draw) -> torch.Tensor:
        if self.routing == "top-k":
            return draw.uniform(self.T, self.E, dtype=FP32).topk(self.k).indices
        if self.routing == "zipf":  # The highest of u^(1 / p) are a draw without replacement, with weights p.
            ranks = torch.arange(1, self.E + 1, device=draw.device)
            return (draw.uniform(self.T, self.E, dtype=FP32).log() * ranks).topk(self.k).indices
        if self.routing == "sparse":
            return draw.integers(self.T, self.k, high=32 * self.E)
        if self.routing == "last":
            return torch.full((self.T, self.k), self.E - 1, device=draw.device)
        ids = draw.integers(self.T, self.k, low=-1, high=self.E + 1, dtype=torch.int32)
        ids[ids == 1] = 0
        ids[1], ids[2], ids[3, 0], ids[4, 0] = -1, self.E - 1, -7, self.E + 100
        return ids


# Layers of real models, for a T that is still to be set.
MODELS = {
    "deepseek-v2-lite": MoeInputs(T=0, E=64, H=2048, I=1408, k=6, r=8),
    "qwen3-30b-a3b": MoeInputs(T=0, E=128, H=2048, I=768, k=8, r=8, lora_alpha=16.0),
    "mixtral": MoeInputs(T=0, E=8, H=4096, I=14336, k=2, r=8),
    "deepseek-v3": MoeInputs(T=0, E=32, H=7168, I=2048, k=8, r=8),  # one rank's eighth of the experts
    "olmoe": MoeInputs(T=0, E=64, H=2048, I=1024, k=8, r=8),
    "512-experts": MoeInputs(T=0, E=512, H=2048, I=512, k=10, r=8),
    "gpt-oss-20b": MoeInputs(T=0, E=32, H=2880, I=2880, k=4, r=8),  # without its biases and its clamp
}


def cancelling_slots(draw: Draw) -> Inputs:
    """Each token names one expert twice, with weights of opposite signs. Neither term fits fp16; their sum does."""
    inputs = MoeInputs(T=19, E=3, H=40, I=24, k=2, r=4, routing="last", gains={"down_proj": 8192})(draw)
    return inputs | {"weights": torch.tensor([16.0, -15.75], device=draw.device).repeat(19, 1)}
