"""The dtypes of the built-in cases, and their short names."""

import torch

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = (BF16, FP16, FP32)


def named(name: str, dtype: torch.dtype, tf32: bool = False) -> str:
    return f"{name}-{'tf32' if tf32 else {BF16: 'bf16', FP16: 'fp16', FP32: 'fp32'}[dtype]}"
