"""MoE-LoRA inputs, with the routings and layouts that have broken real kernels."""

from dataclasses import dataclass

import torch

import torch_impl

from ...op import Draw, Inputs
from ..naming import FP32
from .shards import WEIGHTS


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
