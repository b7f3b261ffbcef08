"""Taking the gradients of `moe_lora`, or of a kernel with its arguments."""

import torch

from compare.ops.moe_lora import WEIGHTS
from torch_impl import moe_lora

TRAINED = ("input_data", "weights", *WEIGHTS)
LORA = tuple(name for name in TRAINED if "proj" not in name)


def gradients(x, kernel=moe_lora, names=TRAINED, dy=None):
    """y, and the gradients by name."""
    leaves = {name: x[name].detach().requires_grad_() for name in names if x[name] is not None}
    *tensors, alpha = (x | leaves).values()
    y = kernel(*tensors, lora_alpha=alpha)
    dy = torch.arange(y.numel(), device=y.device).cos().view_as(y).to(y.dtype) if dy is None else dy
    return {"y": y, **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))}


def assert_equal(got, expected):
    torch.testing.assert_close(got, {name: expected[name] for name in got}, rtol=0, atol=0)
