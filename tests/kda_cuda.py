"""What the tests of `chunk_kda`'s CUDA kernels share."""

import torch

from torch_impl import chunk_kda


def results(inputs):
    leaves = {
        n: x.detach().requires_grad_()
        for n, x in inputs.items()
        if isinstance(x, torch.Tensor) and x.is_floating_point()
    }
    o, _ = chunk_kda(**inputs | leaves)
    return [o.detach(), *torch.autograd.grad(o.sum(), list(leaves.values()))]  # Its cotangent has no strides.
