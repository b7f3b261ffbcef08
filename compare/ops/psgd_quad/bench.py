"""The PSGD-QUAD benchmarks' floor, and their peers."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...declare import Case, Inputs, Peer
from .plain import EagerPSGD


def work(inputs: Inputs, backward: bool) -> tuple[float, float]:
    """A dense factor is squared and applied twice, and takes one Gram matrix and two products to update.

    The gradient is read, and the momentum and the parameter are read and written.
    """
    params = inputs["params"]
    flops = sum(6 * n * p.numel() + 8 * n**3 for p in params for n in p.shape if n * n <= p.numel())
    return flops, 5 * sum(p.nbytes for p in params)


class _GivenGradients(torch.autograd.Function):
    """A loss whose gradients are those that the parameters already hold."""

    @staticmethod
    def forward(ctx: Any, *params: Tensor) -> Tensor:
        ctx.grads = tuple(p.grad for p in params)
        return params[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        return ctx.grads


def _upstream(inputs: Inputs) -> dict[str, Callable[..., Any]]:
    """Xi-Lin Li's psgd.py is not on an index. It is timed if it can be imported."""
    psgd = importlib.import_module("psgd")

    class KronWhiten(torch.optim.Optimizer):
        def __init__(self, params: Sequence[Tensor], lr: float, seed: int) -> None:
            super().__init__(params, {"lr": lr})
            self.inner = psgd.KronWhiten(params, preconditioner_init_scale=1.0, momentum=0.95, dQ="QUAD")

        def step(self, closure: Any = None) -> Any:
            (group,) = self.param_groups
            self.inner.lr_params = group["lr"]
            return self.inner.step(lambda: _GivenGradients.apply(*group["params"]))

    return {"": KronWhiten}


def peers(one_block: Case) -> list[Peer]:
    """Both step each parameter on its own, so one block verifies them."""
    return [
        Peer("upstream KronWhiten", _upstream, one_block),
        Peer("eager torch", lambda _: {"": EagerPSGD}, one_block),
    ]
