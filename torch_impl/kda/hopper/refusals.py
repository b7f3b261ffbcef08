"""Why the CUDA kernels cannot take a problem. Each function returns the reason, or None if they can."""

from collections.abc import Sequence

import torch

from ... import nvrtc
from ...launch import aligned
from ..problem import Problem


def _sizes_refusal(p: Problem, most_keys: int) -> str | None:
    K, V = p.sizes[4:]
    fits = 32 <= K <= most_keys and V >= 32 and K % 8 == V % 8 == 0
    return None if fits else f"K must be from 32 to {most_keys}, V at least 32, and both multiples of 8"


def forward_refusal(
    p: Problem, values: int = 64, dtypes: Sequence[torch.dtype] = (torch.bfloat16, torch.float16)
) -> str | None:
    """This is for a kernel that takes `values` channels of V at a time."""
    if not p.q.dtype == p.k.dtype == p.v.dtype in dtypes:
        return f"q, k and v must all be {' or all '.join(map(str, dtypes))}"
    if reason := _sizes_refusal(p, most_keys=128):
        return reason
    if -p.sizes[5] % values >= 64:
        return f"V must fill more than half of its last slice of {values}"
    if not all(map(aligned, (p.q, p.k, p.v, p.g))):
        return "each row of q, k, v and g must be dense, and start on a 16-byte boundary"
    return nvrtc.refusal(p.q.device)


def segments_refusal(p: Problem) -> str | None:
    """A segment's map lies beside its state, so neither may have padding."""
    K, V = p.sizes[4:]
    return forward_refusal(p) or (None if K % 64 == V % 64 == 0 else "K and V must be multiples of 64")


def scans_refusal(p: Problem, values: int) -> str | None:
    """This is for scans.cu, with programs that each take `values` channels of V."""
    if p.long_chunks:
        if p.q.dtype != torch.bfloat16 or values > 64:
            return "with K above 128, it needs bf16, and has room for 64 channels of V only"
        return _sizes_refusal(p, most_keys=256) or nvrtc.refusal(p.q.device)
    if not p.cuda_chunks:
        return "it needs the path cuda-chunks or long-triton-chunks"
    return forward_refusal(p, values, dtypes=(torch.bfloat16,))


def fp32_scans_refusal(p: Problem) -> str | None:
    """This is for fp32_scans.cu. Of the inputs it reads only the states, so their layout does not matter."""
    if p.q.dtype != torch.float32 or p.sizes[4] != 128 or p.sizes[5] % 32:
        return "it needs fp32, K = 128 and V a multiple of 32"
    return nvrtc.refusal(p.q.device)
