"""The conventions beside `step()` that some optimizers have: a closure, and the modes `train()` and `eval()`."""

import inspect
import traceback
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer


def has_modes(optimizer: Optimizer) -> bool:
    """Whether it moves the parameters between training and evaluation, as a schedule-free optimizer does."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def set_mode(optimizer: Optimizer, training: bool) -> None:
    """Call `train()` or `eval()`, if it has them."""
    if has_modes(optimizer):
        getattr(optimizer, "train" if training else "eval")()


def asks_for_a_closure(optimizer: Optimizer, error: BaseException) -> bool:
    """Whether a `step()` without arguments raised this because it has no closure."""
    if not inspect.signature(optimizer.step).parameters:
        return False
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_about_it = "closure" in f"{error} {last.line}".lower() or "required positional argument" in str(error)
    return isinstance(error, TypeError | AssertionError | ValueError | RuntimeError) and is_about_it


def closure_for(params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> Callable[[], Tensor]:
    """The closure of a linear loss with these gradients. It sets each `grad`, and returns a loss with a graph."""

    @torch.enable_grad()
    def closure() -> Tensor:
        terms = []
        for param, grad in zip(params, grads, strict=True):
            param.grad = None if grad is None else torch.empty_like(param).copy_(grad)
            if grad is not None:
                terms.append((param.float() * grad.float()).sum())
        return torch.stack(terms).sum()

    return closure
