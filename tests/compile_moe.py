"""Compile MoE-LoRA's kernels, forward and backward, for a card that is not there.

`python tests/compile_moe.py 90 [GROUP...]` prints one JSON line per kernel, as `compile_kernels.py` does.
"""

import sys

import torch
from compile_kernels import stand_in

from torch_impl import launch, moe_lora

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def train(dtype, ranks, rows=(0, 1), base=False, adapters=None, I=512, H=512):
    E, T = 2, 80
    tensors = [torch.zeros(T, H, dtype=dtype), torch.zeros(T, 2, dtype=torch.int64), torch.zeros(T, 2)]
    tensors += [torch.zeros(E, *shape, dtype=dtype, requires_grad=base) for shape in ((I, H), (I, H), (H, I))]
    for r, (N, D) in zip(ranks, ((I, H), (I, H), (H, I)), strict=True):
        pair = (torch.zeros(E, *shape, dtype=adapters or dtype, requires_grad=True) for shape in ((r, D), (N, r)))
        tensors += pair if r else (None, None)
    tensors[0].requires_grad_()
    for row in rows:
        with launch.forcing(row):
            y = moe_lora(*tensors, lora_alpha=16)
            y.backward(torch.zeros_like(y))


GROUPS = {
    "model": lambda: train(BF16, (16, 16, 16), rows=[1], base=True),
    "few": lambda: train(BF16, (16, 8, 16), rows=[0]),
    "fp16": lambda: train(FP16, (0, 16, 128), rows=[1], adapters=FP32),
    "widest": lambda: train(FP32, (128, 128, 128), rows=[1], base=True),
    "short": lambda: train(FP32, (2, 40, 7), rows=[0], I=24, H=40),  # With wgmma, this made an illegal access.
    "others": lambda: [train(dtype, (r, r, r), base=True) for dtype in (BF16, FP16, FP32) for r in (0, 16, 32, 128)],
}

if __name__ == "__main__":
    stand_in(int(sys.argv[1]))
    for group in sys.argv[2:] or GROUPS:
        GROUPS[group]()
