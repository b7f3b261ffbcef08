"""Driving an optimizer through a case, for the checks that need one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...harness.conditions import calling_kernel
from ...harness.failure import KernelFailure
from ...row import Kind
from .trial import OptimizerTrial


def schedule(step: int) -> float:
    """The factor on the learning rate. It changes at every step, so that ignoring a scheduler shows at once."""
    return (1.0, 0.5, 0.75)[step % 3]


class Recorder(TorchFunctionMode):
    """Records what `torch.randn`, `randn_like` and `rand` return. With `rare`, each coin is made to come up."""

    def __init__(self, rare: bool) -> None:
        super().__init__()
        self.rare = rare
        self.draws: list[tuple[str, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.randn, torch.randn_like, torch.rand):
            if func is torch.rand and self.rare and result.numel() == 1:
                result.mul_(1e-3)
            self.draws.append(("uniform" if func is torch.rand else "normal", result.detach().clone()))
        return result


class Step(NamedTuple):
    before: list[Tensor]
    grads: list[Tensor]
    lr: float
    updates: list[Tensor]  # (before - after) / lr, in fp64
    recorded: list[tuple[str, Tensor]]


class Training:
    def __init__(self, trial: OptimizerTrial, **changed_options: Any) -> None:
        self._trial, self.options = trial, trial.course.options | changed_options
        self.params = [torch.nn.Parameter(p.clone()) for p in trial.course.params]
        with calling_kernel(trial):
            self.optimizer = trial.op.kernel(self.params, **self.options)
            self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, schedule)

    def step(self, t: int) -> Step:
        """Parameters are drawn anew at the size of their update, which larger ones would hide in their rounding."""
        trial, lr = self._trial, self.options["lr"] * schedule(t)
        draw = trial.draw(f"step {t}")
        grads = trial.course.gradients(draw, t)
        before = [draw.normal(*p.shape, std=lr * trial.course.param_scale) for p in self.params]
        for p, value, grad in zip(self.params, before, grads, strict=True):
            p.data.copy_(value)
            p.grad = grad.clone()
        recorder = Recorder(rare=t == 2)
        with torch.random.fork_rng([] if trial.device == "cpu" else [torch.cuda.current_device()]):
            torch.manual_seed(int(draw.integers(high=2**31)))
            with calling_kernel(trial, poison=True), recorder:
                self.optimizer.step()
                self.scheduler.step()
        for p, value in zip(self.params, before, strict=True):
            if (p.shape, p.dtype) != (value.shape, value.dtype):
                raise KernelFailure(
                    Kind.MALFORMED,
                    f"expected a parameter to stay {value.dtype} {list(value.shape)}, got {p.dtype} {list(p.shape)}",
                )
        updates = [(old.double() - p.detach().double()) / lr for old, p in zip(before, self.params, strict=True)]
        return Step(before, grads, lr, updates, recorder.draws)
