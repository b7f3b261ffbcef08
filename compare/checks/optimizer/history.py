"""Recording what an optimizer does in one training, parameter by parameter."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jax
import torch
from torch import Tensor

from ...budget.stepping.oracle import ParameterSteps
from ...budget.stepping.reference import NOISY_RUNS, StepInputs, WholeStep
from ...declare.randomness import Draws, Randomness, TakenStep
from .snapshots import snapshot
from .training import Step, Training
from .trial import OptimizerTrial

Tree = TypeVar("Tree")
_FINGERPRINT = 4  # Two random tensors that start with so many equal numbers are the same draw.
# The gradients do not shrink as the parameters move, so a learnt step size grows without end. A training that may have
# one stops once its parameters have grown so much, before the squares in its state overflow.
_RUNAWAY = 1e9


class Flaw(NamedTuple):
    """A property that was broken, and the first step at which it was."""

    step: int
    reason: str


@dataclass
class ParameterHistory:
    """What happened to one parameter. The lists have an entry for each step in which it had a gradient."""

    position: int
    numbers: list[int] = field(default_factory=list)  # of those steps
    inputs: list[StepInputs] = field(default_factory=list)
    changes: list[Tensor] = field(default_factory=list)
    states: list[dict[str, Tensor]] = field(default_factory=list)  # after the step
    state_is_read: bool = True  # whether those come from the op's `read_state`, and so have the reference's names
    moved_while_idle: dict[int, bool] = field(default_factory=dict)  # by the number of each step without a gradient
    evaluated: list[Tensor] = field(default_factory=list)  # after the step and `eval()`, if those values are judged
    flaw: Flaw | None = None
    # For a reference that takes the parameters together: the inputs of every step, also of those without a gradient
    whole_inputs: list[StepInputs] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"p{self.position}"

    @property
    def steps(self) -> ParameterSteps:
        return ParameterSteps(
            self.position, self.whole_inputs or self.inputs, self.states if self.state_is_read else None
        )

    @property
    def draws_are_matched(self) -> bool:
        """Whether the reference has all the random numbers that the optimizer used, if it used any."""
        return not any(inputs.noisy_draws for inputs in self.inputs)


class History:
    """A whole training, which it runs. Its tensors are copies, on the device where they are judged."""

    def __init__(self, trial: OptimizerTrial, keep_params: bool = False) -> None:
        self._trial, self._training = trial, Training(trial, keep_params)
        self._fingerprints: set[tuple[float, ...]] = set()
        self.parameters = [ParameterHistory(i) for i in range(len(self._training.params))]
        self.first_grads: list[Tensor] = []  # zeros for a parameter that has none in the first step
        self.cut_at: int | None = None  # the first step that was not taken, if the training ran away
        limit = _RUNAWAY * max(1, self._largest()) if trial.steps_together else None
        for number in range(trial.plan.steps):
            if limit and self._largest() > limit:
                self.cut_at = number
                break
            self._record(number, self._training.step(number))

    def _largest(self) -> float:
        return max((float(p.detach().abs().max()) for p in self._training.params if p.numel()), default=0)

    def _moved(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: x.to(self._trial.judged_on) if isinstance(x, Tensor) else x, tree)

    def _record(self, number: int, step: Step) -> None:
        params, grads = self._moved(step.before), self._moved(step.grads)
        if number == 0:
            self.first_grads = [torch.zeros_like(p) if g is None else g for p, g in zip(params, grads, strict=True)]
        draws: Sequence[Draws] = [None] * len(params)
        noisy_draws: Sequence[Sequence[Draws]] = []
        if randomness := self._trial.op.rule.randomness:
            draws, noisy_draws = self._draws(randomness, number, step)
        whole = None
        if self._trial.steps_together:
            arguments, *own = map(self._trial.for_reference, (self._trial.options, *step.options))
            whole = WholeStep(number, arguments, params, grads, own, step.groups)
        evaluated = self._evaluated()
        for i, parameter in enumerate(self.parameters):
            if whole and (self._trial.has_a_torch_reference or any(grad is not None for grad in grads)):
                parameter.whole_inputs.append(StepInputs(params[i], grads[i], whole.options[i], whole=whole))
            if (grad := grads[i]) is None:
                parameter.moved_while_idle[number] = bool((step.changes[i] != 0).any())
                continue
            options = self._trial.for_reference(step.options[i])
            parameter.numbers.append(number)
            parameter.inputs.append(StepInputs(params[i], grad, options, draws[i], [run[i] for run in noisy_draws]))
            parameter.changes.append(self._moved(step.changes[i]))
            parameter.states.append(self._state(i, number))
            if evaluated:
                parameter.evaluated.append(evaluated[i])

    def _evaluated(self) -> list[Tensor] | None:
        """The parameters after `eval()`, if the op says what they must be. Without modes, they are as they were."""
        if not self._trial.judges_evaluation:
            return None
        evaluated = self._training.in_mode(training=False)
        self._training.in_mode(training=True)
        return self._moved(evaluated)

    def _state(self, index: int, number: int) -> dict[str, Tensor]:
        rule, optimizer, param = self._trial.op.rule, self._training.optimizer, self._training.params[index]
        parameter = self.parameters[index]
        read = rule.read_state(optimizer, param) if rule.read_state else None
        if read is None:
            parameter.state_is_read = False
            return snapshot(optimizer, param)
        state = {name: x.detach().to(self._trial.judged_on, copy=True) for name, x in read.items()}
        if rule.state_flaws and not parameter.flaw and (flaws := rule.state_flaws(state)):
            parameter.flaw = Flaw(number, "; ".join(flaws))
        return state

    def _draws(self, randomness: Randomness, number: int, step: Step) -> tuple[Sequence[Draws], list[Sequence[Draws]]]:
        """Each parameter's draws for the exact run. If those are not the optimizer's, also those of each noisy run."""
        trial, training = self._trial, self._training
        stepped = [grad is not None for grad in step.grads]
        taken = TakenStep(training.optimizer, number, training.params, stepped, step.options, step.recorded)
        matched = self._moved(randomness.matched(taken))
        if matched is None:
            draw = trial.draw(f"unmatched {number}")
            exact, *noisy = (self._moved(randomness.independent(taken, draw)) for _ in range(1 + NOISY_RUNS))
            return exact, noisy
        # The reference takes the draws as they come, so it would not notice that they repeat.
        if trial.op.own_kernel or not randomness.incidental:
            for parameter, own in zip(self.parameters, matched, strict=True):
                if self._seen_before(own) and not parameter.flaw:
                    parameter.flaw = Flaw(number, "its random draws repeat earlier ones")
        return matched, []

    def _seen_before(self, draws: Draws) -> bool:
        """Whether one of these random tensors was drawn before. A mask, whose values repeat anyway, is ignored."""
        seen = False
        for x in jax.tree.leaves(draws):
            if isinstance(x, Tensor) and x.is_floating_point():
                start = tuple(x.flatten()[:_FINGERPRINT].tolist())
                if len(set(start)) == _FINGERPRINT:
                    seen |= start in self._fingerprints
                    self._fingerprints.add(start)
        return seen
