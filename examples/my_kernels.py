"""A stand-in for your own kernel, with the signature of `torch_impl.solve_tril`. It pads each block and calls torch."""

import torch
from torch import Tensor


def solve_tril(A: Tensor, cu_seqlens: Tensor | None = None, output_dtype: torch.dtype = torch.float32) -> Tensor:
    if cu_seqlens is not None:
        raise NotImplementedError("packed sequences")
    T, C = A.shape[1], A.shape[3]
    blocks = torch.nn.functional.pad(A.float(), (0, 0, 0, 0, 0, -T % C)).unflatten(1, (-1, C)).transpose(2, 3)
    identity = torch.eye(C, device=A.device)
    inverse = torch.linalg.solve_triangular(identity + blocks, identity, upper=False)
    return inverse.transpose(2, 3).flatten(1, 2)[:, :T].to(output_dtype)
