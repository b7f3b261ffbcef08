"""A run that is saved, and resumed in an optimizer that was made with other arguments, must go on as if unbroken."""

import io
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...declare.optimizer import Options
from ...declare.optimizer_cases import another_value, other_values
from ...harness.conditions import calling_kernel
from ...harness.failure import KernelFailure
from ...harness.poison import same_bits
from ...row import Kind, Row, Status
from .snapshots import in_fp64, tensors_in
from .training import Checkpoint, Step, Training
from .trial import OptimizerTrial

_FEWEST_STEPS, _MOST_STEPS = 4, 8
# In the generated cases, small gradients follow these steps. A running maximum that is lost then shows.
_STEPS_BEFORE_SAVING = 3
_ROOM = 4  # Two runs differ by chance alone if by no more than so many ulps, or so many times what a repeat does.


class _Resumed(NamedTuple):
    steps: list[Step]
    loaded: dict[str, Tensor]  # the tensors of its `state_dict` straight after loading


def _state_of(state_dict: object) -> object:
    """All of a `state_dict` but its groups."""
    if isinstance(state_dict, Mapping):
        return {name: x for name, x in state_dict.items() if name != "param_groups"}
    return state_dict


def _values(state_dict: object) -> dict[str, Tensor]:
    return {name: in_fp64(x) for name, x in tensors_in(_state_of(state_dict))}


def _other_arguments(trial: OptimizerTrial, checkpoint: Checkpoint) -> Options:
    """Other values for as many arguments as the constructor accepts together. Only those that are saved count."""
    passed = trial.constructor.passed
    others = {"seed": passed["seed"] + 1} if isinstance(passed.get("seed"), int) else {}
    if all(group.joins_at < checkpoint.steps for group in trial.plan.groups):  # A later group takes the constructor's.
        values = {name: (another_value(x),) for name, x in trial.for_reference(passed).items()}
        others |= other_values(passed, values | dict(trial.op.space.options if trial.op.space else {}))
    accepted: Options = {}
    for name, x in trial.variable(others).items():
        if trial.op.own_kernel or trial.keeps(name, x):
            with calling_kernel(trial):
                if trial.constructor.accepts(accepted | {name: x}):
                    accepted[name] = x
    return accepted


class _SavedRun:
    """An unbroken training, and what it saved on its way."""

    def __init__(self, trial: OptimizerTrial) -> None:
        self._trial, training = trial, Training(trial)
        end = min(max(trial.plan.steps, _FEWEST_STEPS), _MOST_STEPS)
        self._later = range(min(_STEPS_BEFORE_SAVING, end - 2), end)
        for number in range(self._later.start):
            training.step(number)
        if trial.has_modes:  # Such an optimizer is saved in evaluation mode, as its users are told to.
            training.in_mode(training=False)
        self.checkpoint, self._file = training.checkpoint(self._later.start), io.BytesIO()
        with calling_kernel(trial):
            state_dict = training.optimizer.state_dict()
            torch.save(state_dict, self._file)
        self.has_state = any(x is not None for x in tree_leaves(_state_of(state_dict)))
        self._saved = _values(state_dict)
        self._steps = [training.step(number) for number in self._later]

    def resumed(self, changed_options: Options) -> _Resumed:
        training = Training(self._trial, changed_options=changed_options, earlier=self.checkpoint)
        if self._trial.has_modes:
            training.in_mode(training=False)
        self._file.seek(0)
        with calling_kernel(self._trial):
            # We wrote these bytes ourselves, and someone else's state may hold classes of their own.
            training.optimizer.load_state_dict(torch.load(self._file, weights_only=self._trial.op.own_kernel))
            loaded = _values(training.optimizer.state_dict())
        return _Resumed([training.step(number) for number in self._later], loaded)

    def first_difference(self, resumed: _Resumed) -> str | None:
        """Say where the resumed run first leaves this one, if it does."""
        for number, ours, theirs in zip(self._later, self._steps, resumed.steps, strict=True):
            for i, pair in enumerate(zip(ours.changes, theirs.changes, strict=True)):
                if not same_bits(*pair):
                    return f"saved after step {self._later.start - 1}, its update of p{i} differs at step {number}"
        return None

    def lost(self, resumed: _Resumed) -> str | None:
        """The path of a saved tensor that loading dropped or changed."""
        for name, x in self._saved.items():
            if name not in resumed.loaded or not same_bits(x, resumed.loaded[name]):
                return name
        return None

    def _drew_the_same(self, resumed: _Resumed) -> bool:
        ours, theirs = ([x for step in steps for _, x in step.recorded] for steps in (self._steps, resumed.steps))
        return bool(ours) and len(ours) == len(theirs) and all(map(same_bits, ours, theirs))

    def differs_by_chance(self, resumed: _Resumed) -> bool:
        """Whether other random numbers, stochastic rounding or the order of atomics may explain the difference."""
        if self._trial.op.rule.randomness and not self._drew_the_same(resumed):
            return True
        training = Training(self._trial)
        for number in range(self._later.start):
            training.step(number)
        if self._trial.has_modes:
            training.in_mode(training=False)
        repeat = [training.step(number) for number in self._later]
        for ours, again, theirs in zip(self._steps, repeat, resumed.steps, strict=True):
            for i, (param, change) in enumerate(zip(ours.before, ours.changes, strict=True)):
                ulp = torch.finfo(param.dtype).eps * (param.double().norm() + change.norm())
                if not (theirs.changes[i] - change).norm() <= _ROOM * max(ulp, (again.changes[i] - change).norm()):
                    return False
        return True


def _fault(trial: OptimizerTrial, run: _SavedRun) -> tuple[Status, str] | None:
    """How the optimizer does not survive a resume, and the status that this earns someone else's."""
    others = _other_arguments(trial, run.checkpoint)
    with_others = run.resumed(others)
    if (difference := run.first_difference(with_others)) is None:
        return None
    alike = run.resumed({})
    if difference_alike := run.first_difference(alike):
        if not run.has_state:
            return "unsupported", "it saves no state"
        if name := run.lost(alike):
            return "fail", f"loading drops or changes {name}; {difference_alike}"
        if not run.differs_by_chance(alike):
            return "fail", f"{difference_alike}, so some of its state is not saved or not loaded"
    if not run.differs_by_chance(with_others):
        culprits = [name for name, x in others.items() if not run.differs_by_chance(run.resumed({name: x}))]
        names = " and ".join(culprits) or "arguments"
        return "fail", f"it steps with the new constructor's {names} in place of what was saved; {difference}"
    return "unsupported", f"{difference}, by no more than its random numbers or one more rounding may explain"


def resume(trial: OptimizerTrial) -> Iterator[Row]:
    """Losing a state fails. Only the op's own optimizer must also save one, and give the same bits."""
    fields: dict[str, object] = {"kind": Kind.NOT_REPEATABLE}
    run = None
    try:
        run = _SavedRun(trial)
        fault = _fault(trial, run)
    except KernelFailure as failure:
        if failure.kind is Kind.OUT_OF_ROOM:
            raise
        status = failure.status(trial.op) if run and run.has_state else "unsupported"
        fault, fields = (status, str(failure)), failure.fields()
    if fault is None:
        yield trial.row("resume", "updates", "pass", reason="equal bits after a save and a resume")
    else:
        fields["reason"] = f"does not survive a save and a resume: {fault[1]}"
        yield trial.row("resume", "updates", "fail" if trial.op.own_kernel else fault[0], **fields)
