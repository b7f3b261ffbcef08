"""Driving an optimizer through a case, for the checks that need one."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...declare.optimizer import Group, Options
from ...harness.conditions import calling_kernel
from ...harness.failure import KernelFailure
from ...row import Kind
from .trial import OptimizerTrial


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
    """The lists are by parameter."""

    before: list[Tensor]
    grads: list[Tensor | None]
    options: list[Options]  # those that the reference takes, with the scheduler's changes
    changes: list[Tensor]  # after - before, in fp64
    recorded: list[tuple[str, Tensor]]

    @property
    def updates(self) -> list[Tensor]:
        return [-change / (own.get("lr") or 1) for change, own in zip(self.changes, self.options, strict=True)]


class Training:
    def __init__(self, trial: OptimizerTrial, redrawn: bool | None = None, **changed_options: Any) -> None:
        self._trial, course = trial, trial.course
        self._redrawn = course.redrawn if redrawn is None else redrawn
        # A course that is meant to be redrawn gives only shapes, and values that are far too large.
        scale = trial.options["lr"] * course.param_scale if course.redrawn and not self._redrawn else 1
        self.params = [torch.nn.Parameter(p * scale) for p in course.params]
        self._groups = [group._replace(options=trial.by_group(group.options)) for group in course.groups]
        first = [self._as_dict(group) for group in self._groups if not group.joins_at]
        passed = trial.constructor.passed | changed_options
        with calling_kernel(trial):
            self.optimizer = trial.op.kernel(first if first else [*self.params], **passed)
            self._rates = [group.get("lr") for group in self.optimizer.param_groups]
        self._groups = self._groups or [Group(range(len(self.params)))]

    def _as_dict(self, group: Group) -> dict[str, Any]:
        return {"params": [self.params[i] for i in group.members], **group.options}

    def _schedule(self, t: int) -> None:
        """As torch's schedulers do, it writes into the groups."""
        trial, course = self._trial, self._trial.course
        for group in (group for group in self._groups if group.joins_at == t > 0):
            self.optimizer.add_param_group(self._as_dict(group))
            self._rates.append(self.optimizer.param_groups[-1].get("lr"))
        undone = trial.by_group(course.retuned(t - 1)) if t else {}
        for own, group, rate in zip(self._groups, self.optimizer.param_groups, self._rates, strict=False):
            if rate is not None and course.schedule(t) != (course.schedule(t - 1) if t else 1):
                group["lr"] = rate * course.schedule(t)
            group.update({name: (trial.options | own.options)[name] for name in undone})
            group.update(trial.by_group(course.retuned(t)))

    def _options(self, index: int, t: int) -> Options:
        trial, own = self._trial, next(group for group in self._groups if index in group.members)
        options = trial.options | own.options | trial.by_group(trial.course.retuned(t))
        return options | ({"lr": options["lr"] * trial.course.schedule(t)} if "lr" in options else {})

    def step(self, t: int) -> Step:
        trial, draw = self._trial, self._trial.draw(f"step {t}")
        options = [self._options(i, t) for i in range(len(self.params))]
        waiting = [i for group in self._groups if group.joins_at > t for i in group.members]
        drawn = enumerate(zip(self.params, trial.course.gradients(draw, t), strict=True))
        # The reference must see a gradient as its parameter can hold it.
        grads = [None if x is None or i in waiting else x.to(p.dtype) for i, (p, x) in drawn]
        for p, grad, own in zip(self.params, grads, options, strict=True):
            if self._redrawn:
                p.data.copy_(
                    draw.normal(
                        *p.shape, std=(own["lr"] or trial.options["lr"]) * trial.course.param_scale, dtype=p.dtype
                    )
                )
            # Its memory is used again, as after zero_grad(set_to_none=False): a state that aliases it then goes wrong.
            p.grad = None if grad is None else (torch.empty_like(p) if p.grad is None else p.grad).copy_(grad)
        before, recorder = [p.detach().clone() for p in self.params], Recorder(rare=t == 2)
        with torch.random.fork_rng([] if trial.device == "cpu" else [torch.cuda.current_device()]):
            torch.manual_seed(int(draw.integers(high=2**31)))
            with calling_kernel(trial, poison=True), recorder if trial.follows_draws else nullcontext():
                self._schedule(t)
                self.optimizer.step()
        for p, value in zip(self.params, before, strict=True):
            if (p.shape, p.dtype) != (value.shape, value.dtype):
                raise KernelFailure(
                    Kind.MALFORMED,
                    f"expected a parameter to stay {value.dtype} {list(value.shape)}, got {p.dtype} {list(p.shape)}",
                )
        changes = [p.detach().double() - old.double() for old, p in zip(before, self.params, strict=True)]
        return Step(before, grads, options, changes, recorder.draws)
