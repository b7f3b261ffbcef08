"""The solve in plain torch, which the gate must not fail. It computes in fp32 and rounds its results.

It works piece by piece only so that the largest cases fit in memory.
"""

import itertools

import torch
from torch import Tensor


def solve_tril(A: Tensor, cu_seqlens: Tensor | None = None, output_dtype: torch.dtype = torch.float32) -> Tensor:
    out, (_, T, _, C) = torch.zeros_like(A, dtype=output_dtype), A.shape
    for start, end in itertools.pairwise([0, T] if cu_seqlens is None else cu_seqlens.tolist()):
        for first, row in itertools.product(range(start, end, C), range(0, len(A), 1024)):
            n = min(C, end - first)
            where = (slice(row, row + 1024), slice(first, first + n), slice(None), slice(n))
            block, identity = A[where].float().transpose(1, 2).tril(-1), torch.eye(n, device=A.device)
            out[where] = torch.linalg.solve_triangular(identity + block, identity, upper=False).transpose(1, 2)
    return out
