"""The dtypes of the built-in cases, and their short names."""

import torch

from ..declare.space import as_text

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = (BF16, FP16, FP32)
E4M3 = torch.float8_e4m3fn


def named(name: str, dtype: torch.dtype, tf32: bool = False) -> str:
    return f"{name}-{'tf32' if tf32 else as_text(dtype)}"
