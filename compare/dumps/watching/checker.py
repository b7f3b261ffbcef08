"""Checking a training loop. Each forward, backward and step leaves a check in a queue, to be read without waiting.

A rerun needs the parameters that the bad call saw. Each step copies them, so the one wait is for the checks of the step
before, which leaves the GPU a whole step of work. If they are too large to copy, it waits for the step's own checks.

The ranks of a team must rerun at the same point of their loops. So they act on a check only where they wait for it.
"""

import collections
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import describe
from ..calls import Args, Call, Kwargs
from ..finiteness import is_finite
from ..origin import own_rank
from ..rerunning import in_rerun_thread
from ..transforms import is_real_call
from .blame import OtherRanksFault, blame
from .checks import BackwardCheck, Check, ForwardCheck, StepCheck, with_their_cotangents
from .findings import Finding, Findings, Found, say
from .following import Backward, Follower, ModelCall
from .jumps import History, Jump
from .ranges import Ranges
from .sharded import deferred_gradients, reshard
from .steps import Copies, Step, standing_as_before, swapped_as_before
from .surveying import Survey
from .team import Team, mesh_of
from .together import blame_together, first_of

Result = TypeVar("Result")
_MOST_KEPT_COTANGENT_BYTES = 2**26


class Options(NamedTuple):
    every_module: bool
    most_copy_bytes: float
    jumps: bool


class _Latest(NamedTuple):
    """The model's latest forward or backward, for a call by hand."""

    cotangents: dict[ModelCall, dict[int, Tensor]]
    copies_since: list[Copies]  # of the steps that have followed it


class LoopChecker:
    """Queues a check for each forward, backward and step, and judges the checks in order."""

    def __init__(self, model: nn.Module, optimizers: list[Optimizer], findings: Findings, options: Options) -> None:
        self.is_on, self.steps = False, 0
        self.follower = Follower(model, options.every_module, self)
        self._model, self._optimizers, self._findings, self._options = model, optimizers, findings, options
        self._checks: collections.deque[Check] = collections.deque()
        self._reading = threading.RLock()
        # The steps
        self._running_step: Step | None = None
        self._spare_copies: dict[Optimizer, Copies] = {}
        self._has_new_calls = False  # whether the model has run since the last step began
        # The ranks
        self._team: Team | None = None
        self._has_sought_team = self._has_met_team = False
        self._raised: ForwardCheck | None = None  # A forward that raised on this rank is no business of its team.
        # What is usual
        self._masking: set[str] = set()  # the modules that have made -inf in steps that went well
        self._history, self._ranges = History(), Ranges()
        self._usual_calls: list[tuple[ModelCall, Call]] = []
        self._latest: _Latest | None = None
        # What has been explained
        self._bad_step: int | None = None  # What else is bad in this step follows from a finding.
        self._has_bad_gradients = self._has_bad_parameters = False

    def finish(self, is_alone: bool) -> None:
        """Judge what is left. After an exception this rank `is_alone`, since the others may be anywhere."""
        if is_alone and self._team is not None:
            self._team = None
            self._checks.extend(filter(None, [self._raised]))
            self._checks = collections.deque(x for x in self._checks if x.is_bad_here(self._masking))
        self.read_checks(wait=True)

    def stop(self) -> None:
        self.is_on = False
        self._checks.clear()
        self._running_step, self._spare_copies, self._latest, self._usual_calls = None, {}, None, []

    # The forward and the backward

    def before_forward(self) -> None:
        self._latest = self._raised = None
        if not self._has_sought_team and torch.distributed.is_available() and torch.distributed.is_initialized():
            held = [p for each in self._optimizers for group in each.param_groups for p in group["params"]]
            mesh = mesh_of([*self._model.parameters(), *held])
            self._has_sought_team, self._team = True, None if mesh is None else Team(mesh)
        self.read_checks(wait=False)

    def wants_sample(self) -> bool:
        return torch.is_grad_enabled() and self._ranges.wants_sample(self.steps)

    def after_forward(self, model_call: ModelCall, outputs: list[Tensor | None], has_raised: bool = False) -> None:
        self._has_new_calls = True
        if self._team is not None and has_raised:
            self._raised = ForwardCheck(model_call, outputs, None, False)
            return
        if self._team is not None and not self._has_met_team:
            self._has_met_team = True
            if not self._team.all_are_here():
                say("not every rank watches this sharded model, so a bad call cannot be rerun to find its module.")
                self._team = None
        self._latest = _Latest({model_call: {}}, [])
        self._queue(lambda: ForwardCheck(model_call, outputs, self._team, self._findings.has("ignored_labels")))

    def after_backward(self, backward: Backward) -> None:
        deferred = [] if self._team is None else deferred_gradients(self._model)
        self._has_new_calls = True
        self._latest = _Latest({each: {} for each in backward.cotangents} if deferred else backward.cotangents, [])
        self._ranges.end_sample(self.steps)
        names, jumps = self.follower.names, self._options.jumps
        self._queue(lambda: BackwardCheck(backward, self.steps, names, deferred, self._team, jumps))
        if not self._optimizers:  # The parameters may change at any time from now on.
            if not deferred:
                self.read_checks(wait=True)
            self.steps += 1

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
        if self._team is not None and not self._team.lags:
            self.read_checks(wait=True)
        elif any(copies.exist for copies in self._queued_copies()):  # Their memory is needed again.
            self.read_checks(wait=True, before_step=self.steps)
        if self.is_on:
            step = Step(optimizer, self.steps, self._spare_copies.pop(optimizer, None), self._options.most_copy_bytes)
            self.read_checks(wait=self._has_new_calls and not step.copies.exist)
            self._running_step, self._has_new_calls = step, False  # A second optimizer's step then needs no wait.

    @torch.compiler.disable
    def after_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
        """An optimizer's post-hook."""
        step, self._running_step = self._running_step, None
        if self.is_on and step is not None:
            step.finish()
            if self._latest is not None:
                self._latest.copies_since.append(step.copies)
            self._queue(lambda: StepCheck(step, self._team if self._has_met_team else None))
            if self._team is not None and not self._team.lags:
                self.read_checks(wait=True)
        if optimizer is self._optimizers[-1]:
            self.steps += 1

    # The queue

    def _queue(self, make: Callable[[], Check]) -> None:
        if self.is_on:
            self._checks.append(make())
            self.read_checks(wait=False)

    def _queued_copies(self) -> list[Copies]:
        return [check.step.copies for check in self._checks if isinstance(check, StepCheck)]

    def read_checks(self, wait: bool, before_step: float = math.inf, may_rerun: bool = True) -> None:
        """Judge the checks whose flags have arrived. With `wait`, also those of every step before `before_step`.

        Without `may_rerun`, it stops at the first that shows trouble.
        """
        with self._reading:
            due = sum(check.step_number < before_step for check in self._checks) if wait else 0
            if due:
                self._checks[due - 1].flags.wait()  # The earlier ones are then ready too.
            while self._checks and (due > 0 or self._checks[0].is_ready()):
                if not self._judge(self._checks[0], may_rerun and (due > 0 or self._team is None)):
                    return
                self._checks.popleft()  # Only now, so that a check is judged again if Ctrl-C cuts its judging short.
                due -= 1
                if self._findings.room <= 0:
                    self.stop()

    def _judge(self, check: Check, may_rerun: bool) -> bool:
        """Judge a check and report on it. Tell whether that is done, which needs `may_rerun` unless all is well."""
        is_bad = check.is_bad(self._masking)
        reading = None if is_bad else check.reading()
        jump = None if reading is None else self._history.jump_in(reading)
        if (is_bad or jump) and not may_rerun:
            return False
        if is_bad:
            self._explain_bad_value(check)
        elif jump:
            self._explain_jump(check, jump)
        else:
            self._learn_from(check)
        if is_bad or jump:
            self._ranges.forget(check.step_number)
        if reading is not None:
            self._history.add(reading, jump is not None)
        if isinstance(check, StepCheck):
            self._spare_copies[check.step.optimizer] = check.step.copies
        if isinstance(check, BackwardCheck):
            self._has_bad_gradients = is_bad
        return True

    def _learn_from(self, check: Check) -> None:
        samples = check.samples()
        for scales, batch_size in samples:
            self._ranges.add(scales, check.step_number, batch_size)
        if isinstance(check, ForwardCheck):
            check.model_call.masking = check.masking_modules()
        if isinstance(check, BackwardCheck):
            self._has_bad_parameters = False
            self._masking.update(*(model_call.masking for model_call in check.cotangents))
            if samples:
                usual = [(each.without_probe(), self._small(call)) for each, call in check.calls()]
                self._usual_calls = [*usual, *self._usual_calls][: 2 * len(usual)]  # A dump may be of this very step.

    def _small(self, call: Call) -> Call:
        """Leave out cotangents that are too large to keep. Ranks may differ in that, so a team keeps single numbers."""
        if self._team is None:
            is_small = sum(x.nbytes for x in call.cotangents.values()) <= _MOST_KEPT_COTANGENT_BYTES
        else:
            is_small = all(x.ndim == 0 for x in call.cotangents.values())
        return call if is_small else call.with_cotangents({})

    # Trouble

    def _in_the_past(self, copies: Sequence[Copies], work: Callable[[], Result]) -> Result:
        """Do `work` in a thread of its own, on the parameters from before the steps that made these copies."""

        def on_earlier_parameters() -> Result:
            if self._team is None:
                with standing_as_before(copies, self._model):
                    return work()
            reshard(self._model)
            with swapped_as_before(copies, self._model):
                return work()

        return in_rerun_thread(on_earlier_parameters)

    def _explain_bad_value(self, check: Check) -> None:
        if check.step_number == self._bad_step:
            return
        try:
            if isinstance(check, StepCheck):
                finding = self._blame_step(check.step)
            else:  # Checks are judged in order, so the steps that are still in the queue came after this call.
                finding = self._in_the_past(self._queued_copies(), functools.partial(self._blame_calls, check))
        except OtherRanksFault:
            say(f"rank {own_rank()} has bad gradients that it cannot repeat: see the other ranks' output.")
            self._bad_step = check.step_number
        except Exception as error:  # Only a bad flag leads to work that can fail, and training must go on.
            where = f"the {check.phase} of step {check.step_number}"
            say(f"a value is not finite in {where}, and its cause could not be sought: {describe(error)}")
            self._findings.add(Found("", check.phase, None, check.step_number, own_rank()))
            self._bad_step = check.step_number
        else:
            if finding is not None:
                self._report_bad_value(check, finding)

    def _report_bad_value(self, check: Check, finding: Finding) -> None:
        if finding.origin.cause != "ignored_labels":
            self._findings.report(finding, self._team)
        elif check.phase == "backward":
            say(f"the gradients of step {check.step_number} are not finite, since a batch has no label that counts.")
        else:
            if not self._findings.has("ignored_labels"):
                opening = f"the loss is NaN in {finding.origin}. Such batches are not reported again."
                self._findings.report(finding, self._team, opening)
            return  # The gradients are usually zero, so the rest of the step is still worth judging.
        self._bad_step = check.step_number

    def _blame_calls(self, check: Check) -> Finding | None:
        has_found_before = self._bad_step is not None
        if has_found_before and self._on_any_rank(not is_finite(list(self._model.parameters()))):
            # Every call is bad until they are mended, as from a checkpoint.
            self._bad_step, self._has_bad_parameters = check.step_number, True
            return None
        seen, names = check.seen(self._masking), self.follower.names
        # A gradient that has not been zeroed is still bad, so only a fault that shows in the call itself is new.
        may_be_old = has_found_before and self._has_bad_gradients and check.phase == "backward"
        if self._team is None:
            return blame(check.calls(), check.phase, seen, names, self._masking, may_be_old)
        is_bad_here = check.is_bad_here(self._masking)
        return blame_together(
            self._team, check.calls(), check.phase, seen, is_bad_here, names, self._masking, may_be_old
        )

    def _blame_step(self, step: Step) -> Finding | None:
        if self._has_bad_parameters or (self._has_bad_gradients and self._bad_step is not None):
            return None
        if self._team is not None:
            return first_of(self._team, step.blame(self.follower.names))
        if own_rank() is not None and step.had_bad_gradients():
            raise OtherRanksFault
        return step.blame(self.follower.names)

    def _on_any_rank(self, own: bool) -> bool:
        return own if self._team is None else self._team.any(own)

    def _survey(self) -> Survey:
        return Survey(self.follower.names, self._ranges, self._usual_calls, self._team)

    def _explain_jump(self, check: Check, jump: Jump) -> None:
        opening = f"{jump}, at step {check.step_number}."
        if self._findings.room == 1 and self._findings.all:
            say(f"{opening} The last dump is kept for a value that is not finite.")
            return
        work = functools.partial(self._survey().finding, check.calls(), "jump", [])
        try:
            finding, has_module = self._in_the_past(self._queued_copies(), work)
        except Exception as error:
            say(f"{opening} Its cause could not be sought: {describe(error)}")
            return
        if own_rank() is not None and self._team is None and not has_module and jump.name != "loss":
            say(f"{opening} No module's scale left its usual range on rank {own_rank()}: see the other ranks' output.")
        else:
            self._findings.report(finding, self._team, _with_rank(opening, finding))

    def examine_latest(self) -> Found:
        """Dump the model's latest call, and name the first module whose scale has left its usual range."""
        with self._reading:
            latest = self._latest
            if not self.is_on or latest is None:
                raise RuntimeError(
                    "there is no call to dump: the watch must be on, and must have seen the model's call"
                )
            if self._team is not None and not self._team.all_are_here():
                raise RuntimeError("the model is sharded, so every rank must ask for the dump at the same point")
            self.read_checks(wait=True, may_rerun=False)  # Their samples are needed.
            notes = []
            if not all(copies.exist for copies in latest.copies_since):
                notes.append("The parameters are from after the step: raise max_copy_gib, or ask before the step.")
            work = functools.partial(self._survey().finding, with_their_cotangents(latest.cotangents), "by_hand", notes)
            finding, _ = self._in_the_past(latest.copies_since, work)
            opening = _with_rank(f"a dump was asked for, at step {finding.origin.step}.", finding)
            return self._findings.report(finding, self._team, opening)


def _with_rank(opening: str, finding: Finding) -> str:
    return opening if finding.origin.rank is None else f"{opening} This is of rank {finding.origin.rank}."
