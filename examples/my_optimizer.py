"""A stand-in for your own optimizer: a wrapper with a common mistake. It never reads what schedulers write."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_impl import PSGDQuad


class Wrapper(torch.optim.Optimizer):
    def __init__(
        self, params: Iterable[torch.Tensor], lr: float = 1e-3, momentum: float = 0.95, **options: Any
    ) -> None:
        params = list(params)
        super().__init__(params, {"lr": lr})
        self.inner = PSGDQuad(params, lr, momentum, **options)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        return self.inner.step(closure)
