"""A training loop that goes NaN, under `compare.watch`. docs/walkthroughs.md follows it to the cause."""

from typing import Any

import torch
from torch import Tensor, nn

import compare


class _Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return nn.functional.softplus(x)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> Tensor:
        e = ctx.saved_tensors[0].exp()
        return dy[0] * (e / (1 + e))  # inf / inf, once x is above 88


class Softplus(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _Softplus.apply(x)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.activation, self.down = nn.Linear(8, 32), Softplus(), nn.Linear(32, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    with compare.watch(model, "dumps", optimizer):
        for step in range(20):
            model(torch.randn(16, 8) * 3**step).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
