"""Small dumps of the failures that people bring."""

from collections.abc import Iterator
from pathlib import Path

import torch

from ...declare import Draw
from ...dumps.writing import save_dump
from ...ops import OPS
from ...ops.kda.inputs import KdaInputs
from ...ops.moe_lora import MoeInputs


def write_dumps(folder: Path, device: str) -> Iterator[Path]:
    kda = KdaInputs("unstable", 64, 1, 16, 32, state=False)(Draw(0, "demo", torch.float32, "cpu"))
    moe = MoeInputs(T=96, E=32, H=32, I=32, k=2, r=8)(Draw(0, "demo", torch.bfloat16, device))
    output = OPS["moe_lora"].kernel(**moe)
    output[((moe["expert_ids"] >= 17) & (moe["expert_ids"] <= 24)).any(1)] = torch.nan
    dumps = {
        "kda_with_l2norm.pt": kda | {"use_qk_l2norm_in_kernel": True},
        "kda_without_l2norm.pt": kda,
        "moe_nan_in_experts_17_to_24.pt": moe | {"output": output},
    }
    for name, entries in dumps.items():
        save_dump(folder / name, entries)
        yield folder / name
