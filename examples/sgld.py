"""Langevin dynamics: an optimizer that draws random numbers. From this folder: `kerntwin run sgld:SGLD`."""

from collections.abc import Callable

import jax.numpy as jnp
import torch
from jax import Array
from torch.optim.optimizer import ParamsT

import compare


class Langevin(torch.optim.Optimizer):
    def __init__(self, params: ParamsT, lr: float = 1e-2, temperature: float = 0.1) -> None:
        super().__init__(params, {"lr": lr, "temperature": temperature})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p.add_(p.grad, alpha=-group["lr"])
                    p.add_(torch.randn_like(p), alpha=(2 * group["lr"] * group["temperature"]) ** 0.5)


def reference(lr: float = 1e-2, temperature: float = 0.1) -> tuple[Callable, Callable]:
    def update(grad: Array, state: tuple, param: Array, *, draws: tuple[Array]) -> tuple[Array, tuple]:
        (noise,) = draws
        return -lr * grad + jnp.sqrt(2 * lr * temperature) * noise, state

    return lambda param: (), update


SGLD = compare.optimizer_op("sgld", Langevin, reference, draws=lambda param, options: [compare.Normal(param.shape)])
