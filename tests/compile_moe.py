"""Compile MoE-LoRA's kernels, forward and backward, for a card that is not there.

`python tests/compile_moe.py 90 [GROUP...]` prints one JSON line per kernel, as `compile_kernels.py` does.
"""

import sys
from unittest import mock

import torch
from compile_kernels import stand_in

from torch_impl import moe_lora
from torch_impl.moe_lora.paths import forcing
from torch_impl.plan import Plan

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SHORT, TALL = "short tiles", "tall tiles"


def train(dtype, ranks, paths=(SHORT, TALL), base=False, adapters=None, I=512, H=512):
    E, T = 2, 80
    tensors = [torch.zeros(T, H, dtype=dtype), torch.zeros(T, 2, dtype=torch.int64), torch.zeros(T, 2)]
    tensors += [torch.zeros(E, *shape, dtype=dtype, requires_grad=base) for shape in ((I, H), (I, H), (H, I))]
    for r, (N, D) in zip(ranks, ((I, H), (I, H), (H, I)), strict=True):
        pair = (torch.zeros(E, *shape, dtype=adapters or dtype, requires_grad=True) for shape in ((r, D), (N, r)))
        tensors += pair if r else (None, None)
    tensors[0].requires_grad_()
    if tensors[-1] is not None:  # PEFT's B has the expert as its innermost axis.
        tensors[-1] = tensors[-1].permute(1, 2, 0).contiguous().permute(2, 0, 1).detach().requires_grad_()
    for path in paths:
        with forcing(path):
            y = moe_lora(*tensors, lora_alpha=16)
            y.backward(torch.zeros_like(y))


def beside_cuda():
    """The Triton kernels of the path "cuda", with the sizes and ranks that the gate gives them."""
    with mock.patch("torch_impl.nvrtc.device_refusal", return_value=None), mock.patch.object(Plan, "launch_cuda"):
        train(BF16, (8, 64, 16), paths=["cuda"], base=True, I=272, H=320)
        train(BF16, (8, 8, 8), paths=["cuda"], I=768, H=2048)


GROUPS = {
    "cuda": beside_cuda,
    "model": lambda: train(BF16, (16, 16, 16), paths=[TALL], base=True),
    "few": lambda: train(BF16, (16, 8, 16), paths=[SHORT]),
    "fp16": lambda: train(FP16, (0, 16, 128), paths=[TALL], adapters=FP32),
    "widest": lambda: train(FP32, (128, 128, 128), paths=[TALL], base=True),
    "short": lambda: train(FP32, (2, 40, 7), paths=[SHORT], I=24, H=40),  # With wgmma, this made an illegal access.
    "others": lambda: [train(dtype, (r, r, r), base=True) for dtype in (BF16, FP16, FP32) for r in (0, 16, 32, 128)],
}

if __name__ == "__main__":
    stand_in(int(sys.argv[1]))
    for group in sys.argv[2:] or GROUPS:
        GROUPS[group]()
