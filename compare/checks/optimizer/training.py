"""Driving an optimizer through a case, for the checks that need one."""

import contextlib
import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from ...declare import Draw
from ...declare.conventions import asks_for_a_closure, closure_for, has_modes, set_mode
from ...declare.optimizer import Options, ParamGroup
from ...declare.randomness import RecordedDraw
from ...harness.conditions import calling_kernel
from ...harness.draws import DrawRecorder
from ...harness.failure import KernelFailure
from ...row import Kind
from .trial import OptimizerTrial

_STEP_OF_FORCED_COINS = 2  # An event that a coin makes rare would otherwise never happen in a short training.


class Step(NamedTuple):
    """What one step was given, and what it did. All lists but the last two have an entry for each parameter."""

    before: list[Tensor]
    grads: list[Tensor | None]
    options: list[Options]  # with the changes of its group and of the scheduler
    changes: list[Tensor]  # after - before, in fp64
    groups: list[ParamGroup]  # those that have joined, in the optimizer's order
    recorded: list[RecordedDraw]

    @property
    def updates(self) -> list[Tensor]:
        """The directions of descent: each change, divided by minus its learning rate."""
        return [-change / (own.get("lr") or 1) for change, own in zip(self.changes, self.options, strict=True)]


class Checkpoint(NamedTuple):
    """What a training needs to go on, beside the optimizer's state."""

    steps: int  # how many were taken
    params: list[Tensor]
    base_rates: list[float | Tensor | None]  # each group's lr before the schedule's factor


class Training:
    """One optimizer on its own copy of a case's parameters.

    Args:
        trial: the case.
        keep_params: never give the parameters new values, even if the plan does.
        changed_options: options that the constructor gets in place of the case's.
        earlier: a training to go on with. The caller loads the optimizer's state.
    """

    def __init__(
        self,
        trial: OptimizerTrial,
        keep_params: bool = False,
        changed_options: Options | None = None,
        earlier: Checkpoint | None = None,
    ) -> None:
        self._trial, self._redrawn = trial, trial.plan.redrawn and not keep_params
        self._options_given = trial.constructor.passed | (changed_options or {})
        self._start(earlier)

    def _start(self, earlier: Checkpoint | None) -> None:
        trial, plan = self._trial, self._trial.plan
        # A plan whose parameters are meant to be redrawn starts them far too large.
        scale = trial.options["lr"] * plan.param_scale if plan.redrawn and not self._redrawn else 1
        values = [p.clone() for p in earlier.params] if earlier else [p * scale for p in plan.params]
        self.params: list[Tensor] = [torch.nn.Parameter(p) for p in values]
        with calling_kernel(trial):
            groups = [self._accepted(group) for group in plan.groups]
            joined = [self._as_dict(group) for group in groups if group.joins_at < (earlier.steps if earlier else 1)]
            self.optimizer = trial.constructor.build(joined or list(self.params), self._options_given)
            rates = [group.get("lr") for group in self.optimizer.param_groups]
        trial.has_modes = has_modes(self.optimizer) and not trial.case.ranks
        self._base_rates = list(earlier.base_rates) if earlier else rates
        self._groups = groups or [ParamGroup(range(len(self.params)))]

    def values(self) -> list[Tensor]:
        """Copies of the parameters as they are now."""
        return [p.detach().clone() for p in self.params]

    def in_mode(self, training: bool) -> list[Tensor]:
        """Call `train()` or `eval()` if the optimizer has them, and give the parameters' values afterwards."""
        with calling_kernel(self._trial):
            set_mode(self.optimizer, training)
        return self.values()

    def checkpoint(self, steps: int) -> Checkpoint:
        """The training as it is now, after so many steps."""
        return Checkpoint(steps, self.values(), list(self._base_rates))

    def _accepted(self, group: ParamGroup) -> ParamGroup:
        """The group without the options that this optimizer lacks, or that it loudly refuses in a group."""
        constructor, options = self._trial.constructor, self._trial.settable(group.options)
        accepted = {name: x for name, x in options.items() if constructor.group_entries(name, x)}
        keys = {name: x for name, x in group.options.items() if name in self._keys}
        return dataclasses.replace(group, options=accepted | keys)

    @property
    def _keys(self) -> set[str]:
        """The keys that a group sets as they are: those that it must have, and those that are not options."""
        trial = self._trial
        named = {name for group in trial.plan.groups for name in group.options}
        return (named - trial.defaults.keys() - trial.constructor.passed.keys()) | set(self._required)

    @property
    def _required(self) -> Options:
        return {
            name: x for name, x in (self._trial.constructor.required or {}).items() if name not in self._trial.pinned
        }

    def _as_dict(self, group: ParamGroup) -> Options:
        entries: Options = {"params": [self.params[i] for i in group.members]}
        for name, x in group.options.items():
            entries |= {name: x} if name in self._keys else self._trial.constructor.group_entries(name, x)
        return entries

    def _schedule(self, step: int) -> None:
        """Add the groups that join now, and write this step's options into the groups, as torch's schedulers do."""
        trial, plan = self._trial, self._trial.plan
        for group in self._groups:
            if step and group.joins_at == step:
                entries = trial.constructor.completed(self._as_dict(group), self._options_given, is_late=True)
                self.optimizer.add_param_group(entries)
                self._base_rates.append(self.optimizer.param_groups[-1].get("lr"))
        last_factor = plan.schedule(step - 1) if step else 1
        last_retuned = trial.schedulable(plan.retuned(step - 1)) if step else {}
        for planned, written, rate in zip(self._groups, self.optimizer.param_groups, self._base_rates, strict=False):
            if rate is not None and plan.schedule(step) != last_factor:
                written["lr"] = rate * plan.schedule(step)
            written.update({name: (trial.options | planned.options)[name] for name in last_retuned})
            written.update(trial.schedulable(plan.retuned(step)))

    def _options(self, index: int, step: int) -> Options:
        """The options that one parameter should step with."""
        trial = self._trial
        group = next(group for group in self._groups if index in group.members)
        options = trial.options | group.options | trial.schedulable(trial.plan.retuned(step))
        if "lr" in options:
            options["lr"] *= trial.plan.schedule(step)
        return options

    def _gradients(self, draw: Draw, step: int) -> list[Tensor | None]:
        """Draw the gradients, each in its parameter's dtype, so that the reference sees what the optimizer does."""
        waiting = [i for group in self._groups if group.joins_at > step for i in group.members]
        drawn = enumerate(zip(self.params, self._trial.plan.gradients(draw, step), strict=True))
        return [None if grad is None or i in waiting else grad.to(param.dtype) for i, (param, grad) in drawn]

    def _load(self, param: Tensor, grad: Tensor | None, options: Options, draw: Draw) -> None:
        if self._redrawn:
            lr = options["lr"] or self._trial.options["lr"]  # A warm-up starts at 0.
            param.data.copy_(draw.normal(*param.shape, std=lr * self._trial.plan.param_scale, dtype=param.dtype))
        if grad is None:
            param.grad = None
        elif param.grad is None:
            param.grad = torch.empty_like(param).copy_(grad)
        else:  # The memory is used again, as after zero_grad(set_to_none=False). A state that aliases it goes wrong.
            param.grad.copy_(grad)

    def step(self, step: int) -> Step:
        """Take the step with this number. Call it for each, in order.

        If the first step asks for a closure, the training starts again, and every step then gets one.
        """
        trial = self._trial
        try:
            return self._step(step)
        except KernelFailure as failure:
            may_restart = not (step or trial.needs_a_closure or trial.case.ranks)
            if not (may_restart and failure.__cause__ and asks_for_a_closure(self.optimizer, failure.__cause__)):
                raise
        trial.needs_a_closure = True
        self._start(None)
        return self._step(step)

    def _step(self, step: int) -> Step:
        trial, draw = self._trial, self._trial.draw(f"step {step}")
        options = [self._options(i, step) for i in range(len(self.params))]
        grads = self._gradients(draw, step)
        if trial.has_modes:
            self.in_mode(training=True)
        for param, grad, own in zip(self.params, grads, options, strict=True):
            self._load(param, grad, own, draw)
        before = self.values()
        recorder = DrawRecorder(force_coins=step == _STEP_OF_FORCED_COINS)
        with torch.random.fork_rng([] if trial.device == "cpu" else [torch.cuda.current_device()]):
            torch.manual_seed(int(draw.integers(high=2**31)))
            with calling_kernel(trial, poison=True), recorder if trial.op.rule.randomness else contextlib.nullcontext():
                self._schedule(step)
                set_mode(self.optimizer, training=True)  # A group that has just joined has a mode of its own.
                if trial.needs_a_closure:
                    self.optimizer.step(closure_for(self.params, grads))  # type: ignore[arg-type]
                else:
                    self.optimizer.step()
        for new, old in zip(self.params, before, strict=True):
            if (new.shape, new.dtype) != (old.shape, old.dtype):
                raise KernelFailure(
                    Kind.MALFORMED,
                    f"expected a parameter to stay {old.dtype} {list(old.shape)}, got {new.dtype} {list(new.shape)}",
                )
        changes = [new.detach().double() - old.double() for old, new in zip(before, self.params, strict=True)]
        groups = sorted((group for group in self._groups if group.joins_at <= step), key=lambda group: group.joins_at)
        return Step(before, grads, options, changes, groups, recorder.draws)
