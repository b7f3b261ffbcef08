"""Following a training loop. Each forward, backward and step leaves a check in a queue, to be read without waiting.

A rerun needs the parameters that the bad call saw. Each step copies them, so the one wait is for the checks of the step
before, which leaves the GPU a whole step of work. If they are too large to copy, it is for this step's own checks.
"""

import collections
import contextlib
import functools
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import describe
from ...files import check_writable
from ..calls import Call, aside, outputs_of, tapped
from ..describing import replay_command
from ..finiteness import extremes, floats_in
from ..origin import ORIGIN, Origin, Phase, own_rank
from ..writing import save_as_new
from .attaching import Outermost, called_by_a_loop, modules_of
from .blame import Elsewhere, blame
from .flags import Flags, largest
from .hunt import Pass
from .probe import Crossing, Fault, Probe, first_fault, in_backward, scalars_of, with_minus_infinity
from .steps import Copies, Step, before_steps

Dump = dict[str, Any] | None


class Found(NamedTuple):
    module: str  # as `model.get_submodule` takes it; "" is the model itself
    phase: Phase
    path: Path | None  # None if the dump could not be written
    step: int  # how many steps the optimizer had made under this watch
    rank: int | None  # None if the process trains alone


class _Check(NamedTuple):
    flags: Flags
    judge: Callable[[np.ndarray], Dump]
    step: int


class Watch:
    """The context manager that `watch` returns. `found` is None until something is."""

    def __init__(
        self, model: nn.Module, folder: Path, optimizers: list[Optimizer], every_module: bool, max_copy_gib: float
    ) -> None:
        self.found: Found | None = None
        self._model, self._folder, self._optimizers = model, folder, optimizers
        self._every_module, self._most_bytes = every_module, max_copy_gib * 2**30
        self._modules = modules_of(model)
        self._names = {module: name for name, module in self._modules.items()}
        self._checks: collections.deque[_Check] = collections.deque()
        self._probe: Probe | None = None
        self._pass: Pass | None = None
        self._cotangents: dict[Pass, dict[int, Tensor]] = {}  # of the backward that is running
        self._step: Step | None = None  # the one that is running
        self._unjudged: collections.deque[Step] = collections.deque()  # those that have ended
        self._spare: dict[Optimizer, Copies] = {}
        self._masking: set[str] = set()
        self._has_passes = False  # since the last wait
        self._steps, self._is_on, self._stack = 0, False, contextlib.ExitStack()

    def __enter__(self) -> "Watch":
        if self._every_module:
            self._probe = Probe(self._modules)
            for handle in self._probe.handles:
                self._stack.enter_context(handle)
        self._stack.enter_context(Outermost(self._begin, self._end).attached(set(called_by_a_loop(self._model))))
        for optimizer in self._optimizers:
            self._stack.enter_context(optimizer.register_step_pre_hook(torch.compiler.disable(self._step_called)))
            self._stack.enter_context(optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)))
        self._switch(self.found is None)
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        passed_over = [RuntimeError] if kind else []  # The GPU may be what has just failed.
        with self._stack, contextlib.suppress(*passed_over):
            self._read(wait=True)
        self._stop()

    def _switch(self, is_on: bool) -> None:
        self._is_on = is_on
        if self._probe:
            self._probe.is_on = is_on

    def _stop(self) -> None:
        self._switch(False)
        self._checks.clear()
        self._unjudged.clear()
        self._pass, self._step, self._spare, self._cotangents = None, None, {}, {}

    # The forward

    def _begin(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_on and not in_backward():  # There it is checkpointing's second call.
            self._read(wait=False)
            self._cotangents = {}  # of a backward that raised
        if self._is_on and not in_backward():
            self._pass = Pass(self._names[module], module, Call.beginning(args, kwargs), self._steps, module.training)

    def _end(self, result: Any) -> Any:
        if not self._is_on or (each := self._pass) is None:
            return result
        self._pass, self._has_passes, crossings, outputs = None, True, self._drain(), floats_in(result)
        ends = [extremes(x)[1] if x.numel() > 1 else x.detach().abs().reshape(()) for x in outputs]  # -inf is no loss.
        self._queue([*scalars_of(crossings), *ends], functools.partial(self._judge_forward, each, crossings))
        return tapped(result, outputs_of(result), functools.partial(self._cotangent, each)) if self._is_on else result

    def _judge_forward(self, each: Pass, crossings: list[Crossing], values: np.ndarray) -> Dump:
        flags, ends = np.split(values, [2 * len(crossings)])
        each.masking = {x.maker.module for x in with_minus_infinity(crossings, flags) if x.maker}
        if not (seen := first_fault(crossings, flags, self._masking)) and (ends < math.inf).all():
            return None
        return self._blame([(each, each.call)], "forward", seen)

    def _blame(self, calls: list[tuple[Pass, Call]], phase: Phase, seen: Fault | None) -> Dump:
        """Checks are judged in order, so the steps that are still unjudged came after these calls."""
        with contextlib.ExitStack() as stack:
            for each, _ in calls:
                stack.enter_context(before_steps(self._unjudged, each.module))
            return aside(lambda: blame(calls, phase, seen, self._modules, self._masking))

    # The backward

    def _cotangent(self, each: Pass, position: int, x: Tensor) -> None:
        if self._is_on:
            if not self._cotangents:
                torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)
            self._cotangents.setdefault(each, {})[position] = x

    def _after_backward(self) -> None:
        cotangents, self._cotangents, self._has_passes, crossings = self._cotangents, {}, True, self._drain()
        if self._is_on and cotangents:
            gradients = [p.grad for module in self._names for p in module._parameters.values() if p is not None]
            scalars = [*scalars_of(crossings), largest(gradients)]
            self._queue(scalars, functools.partial(self._judge_backward, cotangents, crossings))
        if not self._optimizers:  # The parameters may change at any time from now on.
            self._read(wait=True)
            self._steps += 1

    def _judge_backward(
        self, cotangents: dict[Pass, dict[int, Tensor]], crossings: list[Crossing], values: np.ndarray
    ) -> Dump:
        if not (seen := first_fault(crossings, values[:-1], self._masking)) and math.isfinite(values[-1]):
            self._masking.update(*(each.masking for each in cotangents))
            return None
        calls = [(each, each.call.with_cotangents(own)) for each, own in cotangents.items()]
        return self._blame(calls, "backward", seen)

    # The step

    def _step_called(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._before_step(optimizer)
            return None

        def then_wait() -> Any:  # The closure has the forward and the backward.
            loss = closure()
            self._before_step(optimizer)
            return loss

        return (
            (args, kwargs | {"closure": then_wait})
            if "closure" in kwargs
            else ((args[0], then_wait, *args[2:]), kwargs)
        )

    def _before_step(self, optimizer: Optimizer) -> None:
        self._step = None
        if any(step.copies.kept for step in self._unjudged):  # Their memory is needed again.
            self._read(wait=True, before_step=self._steps)
        if self._is_on:
            step = Step(optimizer, self._steps, self._spare.pop(optimizer, None), self._most_bytes)
            self._read(wait=self._has_passes and not step.copies.kept)
            self._step, self._has_passes = step, False  # A second optimizer's step then needs no wait.

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._is_on and (step := self._step):
            self._step = None
            step.finish()
            self._unjudged.append(step)
            self._queue([largest(step.parameters)], functools.partial(self._judge_step, optimizer, step))
        self._steps += optimizer is self._optimizers[-1]

    def _judge_step(self, optimizer: Optimizer, step: Step, values: np.ndarray) -> Dump:
        self._spare[optimizer] = self._unjudged.popleft().copies
        if math.isfinite(values[0]):
            return None
        if own_rank() is not None and step.had_bad_gradients():
            raise Elsewhere
        owners = reversed(self._modules.items())  # A tied parameter goes by its first name.
        names = {p: f"{name}.{own}" for name, x in owners for own, p in x.named_parameters(recurse=False)}
        return step.dump(names)

    # The queue

    def _drain(self) -> list[Crossing]:
        return self._probe.drain() if self._probe else []

    def _queue(self, scalars: Sequence[Tensor], judge: Callable[[np.ndarray], Dump]) -> None:
        self._checks.append(_Check(Flags(scalars), judge, self._steps))
        self._read(wait=False)

    def _read(self, wait: bool, before_step: float = math.inf) -> None:
        due = [check for check in self._checks if check.step < before_step] if wait and self._is_on else []
        if due:
            due[-1].flags.wait()  # The earlier ones are then ready too.
        while self._is_on and self._checks and ((due and due.pop()) or self._checks[0].flags.is_ready()):
            flags, judge, _ = self._checks.popleft()
            self._switch(False)  # The hooks must not follow a repeated call.
            try:
                entries = judge(flags.values())
            except Elsewhere:
                _say(f"rank {own_rank()} has bad gradients that it cannot repeat: see the other ranks' output.")
                return self._stop()
            except Exception as error:  # Training must go on.
                _say(
                    f"a value is not finite in step {self._steps}, and its cause could not be sought: {describe(error)}"
                )
                return self._stop()
            if entries:
                self._report(entries)
                return self._stop()
            self._switch(True)

    def _report(self, entries: dict[str, Any]) -> None:
        origin, path = Origin(**entries[ORIGIN]), None
        wanted = self._folder / f"step{origin.step}-rank{origin.rank or 0}-{origin.phase}.pt"
        try:
            path = save_as_new(wanted, entries)
            more = f"To learn why, run: {replay_command(path, entries)}"
        except (OSError, RuntimeError) as error:
            more = f"{wanted} could not be written: {error}"
        _say(" ".join([f"the first value that is not finite is in {origin}.", *origin.notes, more]))
        self.found = Found(origin.module or "", origin.phase, path, origin.step or 0, origin.rank)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"kerntwin: {text}", file=sys.stderr, flush=True)


def watch(
    model: nn.Module,
    folder: str | Path,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    every_module: bool | None = None,
    max_copy_gib: float = 4.0,
) -> Watch:
    """Around a training loop: find the first module or step that makes a NaN or an infinity, and dump it in `folder`.

    It prints the command that replays the dump, and then stops watching. Training goes on, with the same results.

    Args:
        optimizer: one, or several in the order in which they step. Without it, no step is watched, and each backward
            ends with a wait for the GPU.
        every_module: also flag each module's results as they are made. That names a fault that does not repeat, or
            never reaches the loss, and costs more time. By default it is on for a model on the CPU.
        max_copy_gib: a step can be replayed only from a copy of the parameters and the optimizer's state. None is
            kept if it would be larger than this.
    """
    given = optimizer if isinstance(optimizer, Sequence) else [optimizer] * (optimizer is not None)
    optimizers: list[Any] = [getattr(x, "optimizer", x) for x in given]  # accelerate and Lightning wrap theirs.
    if wrong := [each for each in optimizers if not isinstance(each, Optimizer)]:
        raise TypeError(f"optimizer: expected a torch.optim.Optimizer, got {type(wrong[0]).__name__}")
    check_writable(Path(folder, "dump.pt"))
    if every_module is None:
        every_module = isinstance(model, nn.Module) and not any(p.is_cuda for p in model.parameters())
    return Watch(model, Path(folder), optimizers, every_module, max_copy_gib)
