"""Checking a training loop. Each forward, backward and step leaves a check in a queue, to be read without waiting.

A rerun needs the parameters that the bad call saw. Each step copies them, so the one wait is for the checks of the step
before, which leaves the GPU a whole step of work. If they are too large to copy, it waits for the step's own checks.
"""

import collections
import contextlib
import functools
import math
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import describe
from ...files import check_writable
from ..calls import Args, Call, Kwargs
from ..describing import replay_command
from ..finiteness import extremes, floats_in
from ..origin import Origin, Phase, own_rank
from ..rerunning import in_rerun_thread
from ..transforms import is_real_call
from ..writing import save_as_new
from .blame import Finding, OtherRanksFault, blame
from .flags import Flags, largest_magnitude
from .following import Backward, Follower, ModelCall
from .interception import intercepting
from .modules import check_watchable
from .probe import Crossing, Fault, first_fault, scalars_of, with_minus_infinity
from .steps import Copies, Step, before_steps


class Found(NamedTuple):
    """Where `watch` found the first value that is not finite."""

    module: str  # as `model.get_submodule` takes it; "" is the model itself
    phase: Phase
    path: Path | None  # of the dump; None if it could not be written
    step: int  # how many steps the optimizer had made under this watch
    rank: int | None  # None if the process trains alone


def watch(
    model: nn.Module,
    folder: str | Path,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    every_module: bool | None = None,
    max_copy_gib: float = 4.0,
) -> "Watch":
    """Around a training loop, find the first module or optimizer step that makes a NaN or an infinity, and dump it.

    It prints the command that replays the dump, and then stops watching. Training goes on, with the same results.

    Args:
        model: a module, which may be wrapped in DDP or `torch.compile`, or sharded with `fully_shard`.
        folder: where to write the dump.
        optimizer: one, or several in the order in which they step. Without it, no step is watched, and each backward
            ends with a wait for the GPU.
        every_module: also flag each module's results as they are made. That names a fault that does not repeat, or
            never reaches the loss, and costs more time. By default it is on for a model on the CPU.
        max_copy_gib: a step can be replayed only from a copy of the parameters and the optimizer's state. None is
            kept if it would be larger than this.

    Returns:
        A context manager. Its `found` attribute is None, and then a `Found`.

    Example:
        >>> with compare.watch(model, "dumps", optimizer) as watch:
        ...     train()
        >>> watch.found
        Found(module='layers.3.mlp', phase='backward', path=PosixPath('dumps/step40-rank0-backward.pt'), step=40, ...)
    """
    check_watchable(model)
    if optimizer is None:
        optimizer = []
    optimizers = [_unwrapped(each) for each in (optimizer if isinstance(optimizer, Sequence) else [optimizer])]
    check_writable(Path(folder, "dump.pt"))
    if every_module is None:
        every_module = not any(p.is_cuda for p in model.parameters())
    return Watch(model, Path(folder), optimizers, every_module, max_copy_gib)


def _unwrapped(optimizer: object) -> Optimizer:
    inner = getattr(optimizer, "optimizer", optimizer)  # accelerate and Lightning wrap theirs.
    if not isinstance(inner, Optimizer):
        raise TypeError(f"optimizer: expected a torch.optim.Optimizer, got {type(inner).__name__}")
    return inner


class Watch:
    """The context manager that `watch` returns. Its `found` is None until it has found something."""

    def __init__(
        self, model: nn.Module, folder: Path, optimizers: list[Optimizer], every_module: bool, max_copy_gib: float
    ) -> None:
        self._checker = _LoopChecker(model, folder, optimizers, every_module, max_copy_gib * 2**30)
        self._optimizers = optimizers
        self._attachments = contextlib.ExitStack()

    @property
    def found(self) -> Found | None:
        return self._checker.found

    def __enter__(self) -> "Watch":
        checker = self._checker
        self._attachments.enter_context(intercepting(checker.follower))
        for optimizer in self._optimizers:  # An optimizer's copies and pickles leave its hooks out.
            self._attachments.enter_context(optimizer.register_step_pre_hook(checker.step_called))
            self._attachments.enter_context(optimizer.register_step_post_hook(checker.after_step))
        checker.is_on = self.found is None
        return self

    def __exit__(self, error_type: type | None, *details: object) -> None:
        try:
            self._checker.read_checks(wait=True)
        except RuntimeError:
            if error_type is None:  # Otherwise the GPU may be what has just failed, and the loop's own error says so.
                raise
        finally:
            self._checker.stop()
            self._attachments.close()


class _Check(NamedTuple):
    flags: Flags
    judge: Callable[[np.ndarray], Finding | None]  # takes the flags' values
    phase: Phase
    step_number: int
    step: Step | None  # for the check of a step


class _LoopChecker:
    """Queues a check for each forward, backward and step, and judges the checks in order."""

    def __init__(
        self, model: nn.Module, folder: Path, optimizers: list[Optimizer], every_module: bool, most_bytes: float
    ) -> None:
        self.found: Found | None = None
        self.is_on, self.steps = False, 0
        self.follower = Follower(model, every_module, self)
        self._folder, self._optimizers, self._most_bytes = folder, optimizers, most_bytes
        self._checks: collections.deque[_Check] = collections.deque()
        self._reading = threading.RLock()
        self._running_step: Step | None = None
        self._spare_copies: dict[Optimizer, Copies] = {}
        self._masking: set[str] = set()  # the modules that have made -inf in steps that went well
        self._has_new_calls = False  # whether the model has run since the last step began

    def stop(self) -> None:
        self.is_on = False
        self._checks.clear()
        self._running_step, self._spare_copies = None, {}

    # The forward and the backward

    def before_forward(self) -> None:
        self.read_checks(wait=False)

    def after_forward(self, model_call: ModelCall, outputs: list[Tensor | None]) -> None:
        self._has_new_calls = True
        crossings = _crossings_of([model_call])
        # An output may hold -inf as a mask, but not if it is a single number such as a loss.
        peaks = [extremes(x)[1] if x.numel() > 1 else x.detach().abs().reshape(()) for x in floats_in(outputs)]
        judge = functools.partial(self._judge_forward, model_call, crossings)
        self._queue([*scalars_of(crossings), *peaks], judge, "forward")

    def _judge_forward(self, model_call: ModelCall, crossings: list[Crossing], values: np.ndarray) -> Finding | None:
        flags, peaks = np.split(values, [2 * len(crossings)])
        model_call.masking = {x.maker.module for x in with_minus_infinity(crossings, flags) if x.maker}
        seen = first_fault(crossings, flags, self._masking)
        if seen is None and (peaks < math.inf).all():
            return None
        return self._blame([(model_call, model_call.call)], "forward", seen)

    def after_backward(self, backward: Backward) -> None:
        self._has_new_calls = True
        crossings = _crossings_of(list(backward.cotangents))
        gradients = [p.grad for module in self.follower.names for p in module._parameters.values() if p is not None]
        judge = functools.partial(self._judge_backward, backward, crossings)
        self._queue([*scalars_of(crossings), largest_magnitude(gradients)], judge, "backward")
        if not self._optimizers:  # The parameters may change at any time from now on.
            self.read_checks(wait=True)
            self.steps += 1

    def _judge_backward(self, backward: Backward, crossings: list[Crossing], values: np.ndarray) -> Finding | None:
        seen = first_fault(crossings, values[:-1], self._masking)
        if seen is None and math.isfinite(values[-1]):
            self._masking.update(*(model_call.masking for model_call in backward.cotangents))
            return None
        calls = [(each, each.call.with_cotangents(cotangents)) for each, cotangents in backward.cotangents.items()]
        return self._blame(calls, "backward", seen)

    def _blame(self, calls: list[tuple[ModelCall, Call]], phase: Phase, seen: Fault | None) -> Finding | None:
        """Checks are judged in order, so the steps that are still in the queue came after these calls."""
        later_steps = [check.step for check in self._checks if check.step]

        def blame_before_those_steps() -> Finding | None:
            with contextlib.ExitStack() as stack:
                for model_call, _ in calls:
                    stack.enter_context(before_steps(later_steps, model_call.module))
                return blame(calls, phase, seen, self.follower.names, self._masking)

        return in_rerun_thread(blame_before_those_steps)

    # The step

    @torch.compiler.disable
    def step_called(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """An optimizer's pre-hook. A closure holds the forward and the backward, so the step begins after it."""
        self.follower.note_step()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._before_step(optimizer)
            return None

        def closure_then_step() -> object:
            loss = closure()
            self._before_step(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": closure_then_step}
        return (args[0], closure_then_step, *args[2:]), kwargs

    def _before_step(self, optimizer: Optimizer) -> None:
        self._running_step = None
        if not is_real_call():
            return
        if any(check.step and check.step.copies.exist for check in self._checks):  # Their memory is needed again.
            self.read_checks(wait=True, before_step=self.steps)
        if self.is_on:
            step = Step(optimizer, self.steps, self._spare_copies.pop(optimizer, None), self._most_bytes)
            self.read_checks(wait=self._has_new_calls and not step.copies.exist)
            self._running_step, self._has_new_calls = step, False  # A second optimizer's step then needs no wait.

    @torch.compiler.disable
    def after_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
        """An optimizer's post-hook."""
        step, self._running_step = self._running_step, None
        if self.is_on and step is not None:
            step.finish()
            self._queue([largest_magnitude(step.parameters)], functools.partial(self._judge_step, step), "step", step)
        if optimizer is self._optimizers[-1]:
            self.steps += 1

    def _judge_step(self, step: Step, values: np.ndarray) -> Finding | None:
        self._spare_copies[step.optimizer] = step.copies
        if math.isfinite(values[0]):
            return None
        if own_rank() is not None and step.had_bad_gradients():
            raise OtherRanksFault
        return step.blame(self.follower.names)

    # The queue

    def _queue(
        self,
        scalars: Sequence[Tensor],
        judge: Callable[[np.ndarray], Finding | None],
        phase: Phase,
        step: Step | None = None,
    ) -> None:
        if self.is_on:
            self._checks.append(_Check(Flags(scalars), judge, phase, self.steps, step))
            self.read_checks(wait=False)

    def read_checks(self, wait: bool, before_step: float = math.inf) -> None:
        """Judge the checks whose flags have arrived. With `wait`, also those of every step before `before_step`."""
        with self._reading:
            due = sum(check.step_number < before_step for check in self._checks) if wait else 0
            if due:
                self._checks[due - 1].flags.wait()  # The earlier ones are then ready too.
            while self._checks and (due > 0 or self._checks[0].flags.is_ready()):
                if self._judge(self._checks[0]):
                    self.stop()
                    return
                self._checks.popleft()  # Only now, so that a check is judged again if Ctrl-C cuts its judging short.
                due -= 1

    def _judge(self, check: _Check) -> bool:
        """Judge a check and report on it. Tell whether it ends the watch."""
        values = check.flags.values()
        try:
            finding = check.judge(values)
        except OtherRanksFault:
            _say(f"rank {own_rank()} has bad gradients that it cannot repeat: see the other ranks' output.")
            return True
        except Exception as error:  # Only a bad flag leads to work that can fail, and training must go on.
            where = f"the {check.phase} of step {check.step_number}"
            _say(f"a value is not finite in {where}, and its cause could not be sought: {describe(error)}")
            self.found = Found("", check.phase, None, check.step_number, own_rank())
            return True
        if finding:
            self.found = _report(finding, self._folder)
        return finding is not None


def _crossings_of(model_calls: list[ModelCall]) -> list[Crossing]:
    return [crossing for each in model_calls if each.probe for crossing in each.probe.take_crossings()]


def _report(finding: Finding, folder: Path) -> Found:
    """Write the dump, and print the command that replays it."""
    origin = Origin.of(finding.entries)
    assert origin is not None
    wanted = folder / f"step{origin.step}-rank{origin.rank or 0}-{origin.phase}.pt"
    try:
        path = save_as_new(wanted, finding.entries)
        advice = f"To learn why, run: {replay_command(path, finding.entries)}"
    except (OSError, RuntimeError) as error:
        path, advice = None, f"{wanted} could not be written: {error}"
    _say(" ".join([f"the first value that is not finite is in {origin}.", *origin.notes, advice]))
    return Found(finding.module, origin.phase, path, origin.step or 0, origin.rank)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"kerntwin: {text}", file=sys.stderr, flush=True)
