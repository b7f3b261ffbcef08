"""A user's op whose backward divides inf by inf, and a module with no op."""

import jax
import torch

from compare import Case, Op


class NaiveSoftplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.nn.functional.softplus(x)

    @staticmethod
    def backward(ctx, dy):
        e = ctx.saved_tensors[0].exp()
        return dy * e / (1 + e)


def softplus(logits):
    return NaiveSoftplus.apply(logits)


def naive_softmax(x, dim=-1):
    return x.exp() / x.exp().sum(dim, keepdim=True)


SOFTPLUS = Op(
    "matmul",  # A dump must not take it for the built-in op of that name.
    softplus,
    lambda x: jax.nn.softplus(x),
    [Case("fp32", lambda draw: {"x": draw.normal(8, 64)})],
    outputs="activation",
    axes=dict.fromkeys(("x", "activation"), ("token", "channel")),
    differentiable="x",
)


class Gain(torch.nn.Module):
    """At a gain of 0, the gain's gradient is infinite and every other result is finite."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(gain))

    def forward(self, x):
        return x * self.gain.sqrt()
