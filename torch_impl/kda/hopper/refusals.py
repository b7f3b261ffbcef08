"""Why the CUDA kernels cannot take a problem. Each function returns the reason, or None if they can."""

from collections.abc import Sequence

import torch

from ... import nvrtc
from ...launch import aligned
from ..problem import Problem


def forward_refusal(
    p: Problem, values: int = 64, dtypes: Sequence[torch.dtype] = (torch.bfloat16, torch.float16)
) -> str | None:
    """This is for a kernel that takes `values` channels of V at a time."""
    K, V = p.sizes[4:]
    if not p.q.dtype == p.k.dtype == p.v.dtype in dtypes:
        return f"q, k and v must all be {' or all '.join(map(str, dtypes))}"
    if not (64 <= K <= 128 and V >= 64 and K % 8 == V % 8 == 0):
        return "K must be from 64 to 128, V at least 64, and both multiples of 8"
    if -V % values >= 64:
        return f"V must fill more than half of its last slice of {values}"
    if not all(map(aligned, (p.q, p.k, p.v, p.g))):
        return "each row of q, k, v and g must be dense, and start on a 16-byte boundary"
    return nvrtc.refusal(p.q.device)


def segments_refusal(p: Problem) -> str | None:
    """A segment's map lies beside its state, so neither may have padding."""
    K, V = p.sizes[4:]
    return forward_refusal(p) or (None if K % 64 == V % 64 == 0 else "K and V must be multiples of 64")


def chunks_refusal(p: Problem) -> str | None:
    """This is for prepare.cu and grad_keys.cu. In fp16 their blocks are those of scaled.py, which need a bound."""
    K, V = p.sizes[4:]
    if reason := forward_refusal(p):
        return reason
    if p.q.dtype == torch.bfloat16:
        return None
    if K != 128 or V % 128 or p.g.dtype == torch.float32:
        return "fp16 needs K = 128, V a multiple of that, and a g of 16 bits"
    if not (p.l2norm and p.beta_max > 0 and p.gate != "given" and 2**-10 <= abs(p.scale) <= 2):
        return "fp16 needs the norm, the gate and beta's sigmoid in the kernel, and a scale from 2^-10 to 2"
    return None


def scans_refusal(p: Problem, values: int) -> str | None:
    """This is for scans.cu, with programs that each take `values` channels of V."""
    if p.long_chunks:
        return "K = 256 leaves room for 64 channels of V only" if values > 64 else nvrtc.refusal(p.q.device)
    if not p.cuda_chunks:
        return "it needs the path cuda-chunks or long-triton-chunks"
    return forward_refusal(p, values, dtypes=(torch.bfloat16,))


def fp32_scans_refusal(p: Problem) -> str | None:
    """This is for fp32_scans.cu. Of the inputs it reads only the states, so their layout does not matter."""
    if p.q.dtype != torch.float32 or p.sizes[4] != 128 or p.sizes[5] % 32:
        return "it needs fp32, K = 128 and V a multiple of 32"
    return nvrtc.refusal(p.q.device)
