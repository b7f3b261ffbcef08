"""The reference's side of one training.

At each step the reference starts from the parameter that the optimizer really had. Its state is its own, so that each
noisy run's errors add up as an optimizer's do, unless it is restarted from the optimizer's state.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import torch
from jax.typing import ArrayLike
from torch import Tensor

from ...declare import OptimizerOp
from ...declare.drawn import Drawn
from ...declare.optimizer import ReferenceFactory
from ...declare.quantized_state import QuantizedState
from ...declare.torch_optimizer import is_torch_optimizer
from ...errors import origin
from .. import aten
from ..bridge import in_fp64_on
from ..reference import Arrays
from .coupled import CoupledSteps
from .marked import MarkedSteps
from .model import StepModel
from .quantized import rounded_runs
from .recorded import RecordedSteps
from .recording import RecordedTraining, record_training
from .reference import EVALUATED, STATE, UPDATE, OptimizerReference, StepInputs, WholeStep
from .series import Series
from .traced import TracedSteps


class ParameterSteps(NamedTuple):
    """The steps in which one parameter had a gradient. For a reference that takes all together, also the others."""

    position: int  # its position among the parameters
    inputs: Sequence[StepInputs]
    # The optimizer's state after each step, under the reference's names. It is None if that state cannot be read.
    states: Sequence[Mapping[str, Tensor]] | None


class Expected(NamedTuple):
    """What an optimizer should give for one parameter."""

    update: Series
    state: dict[str, Series]  # by the names of the reference's leaves
    units: list[float]  # At each step, the parameter's change is the update times this.
    unmodelled: list[str]

    def as_updates(self, changes: Sequence[Tensor]) -> Tensor:
        """The updates [steps, *shape] that these changes of the parameter stand for."""
        return torch.stack([change / unit for change, unit in zip(changes, self.units, strict=True)])


def _is_float(x: ArrayLike) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(x), jnp.floating))


def _with_own_options(inputs: StepInputs, position: int) -> WholeStep:
    """The step of all the parameters, in which this one's group has the options of these inputs."""
    whole = inputs.whole
    assert whole is not None
    members = next((group.members for group in whole.groups if position in group.members), ())
    return whole._replace(options=[inputs.options if i in members else own for i, own in enumerate(whole.options)])


class TrainingOracle:
    """It runs an op's reference, or a variant or form of that, over the steps of one parameter at a time."""

    def __init__(self, drawn: Drawn[OptimizerOp], first_grads: Sequence[Tensor]) -> None:
        """`first_grads` are those of all the parameters in the training's first step."""
        self._drawn, self._first_grads = drawn, first_grads
        self._converted_grads: dict[type, list[ArrayLike]] = {}
        self._recordings: dict[tuple[ReferenceFactory, str], RecordedTraining] = {}

    def _model(self, factory: ReferenceFactory, steps: ParameterSteps) -> tuple[OptimizerReference, StepModel]:
        rule, first = self._drawn.op.rule, steps.inputs[0]
        reference = OptimizerReference(factory, rule.not_for_update, rule.eval_params)
        if is_torch_optimizer(factory):
            return reference, self._recorded_model(reference, steps)
        if first.whole:
            return reference, CoupledSteps(self._drawn, reference, steps.inputs, steps.position)
        if reference.is_marked:
            return reference, MarkedSteps(self._drawn, reference, first, errors_add_up=steps.states is None)
        return reference, TracedSteps(self._drawn, reference, first, steps.position)

    def _recorded_model(self, reference: OptimizerReference, steps: ParameterSteps) -> RecordedSteps:
        """All parameters share one recording. A guess at a failure's cause has other options, and so its own."""
        wholes = [_with_own_options(inputs, steps.position) for inputs in steps.inputs]
        key = reference.factory, repr([whole.options for whole in wholes])
        is_new = key not in self._recordings
        if is_new:
            try:
                self._recordings[key] = record_training(reference.factory, dict(self._drawn.op.rule.defaults), wholes)
            except aten.Untranslatable as error:
                where = f", at {location}" if (location := origin(error)["location"]) else ""
                raise self._drawn.refuse(f"the reference cannot be traced{where}: {error}") from error
        model = RecordedSteps(self._drawn, reference, steps.inputs[0], steps.position, self._recordings[key])
        if is_new:
            with self._running(reference, model):
                model.check_translation(steps.inputs)
        return model

    @staticmethod
    @contextlib.contextmanager
    def _running(reference: OptimizerReference, model: StepModel) -> Iterator[None]:
        with in_fp64_on(model.device), reference.current():
            yield

    def _start(self, model: StepModel) -> Arrays:
        def first_grads() -> list[ArrayLike]:
            if type(model) not in self._converted_grads:
                self._converted_grads[type(model)] = [model.array(grad) for grad in self._first_grads]
            return self._converted_grads[type(model)]

        return model.start(first_grads)

    def _restarted(self, model: StepModel, state: Arrays, read: Mapping[str, Tensor]) -> Arrays:
        """The reference's state with the optimizer's tensors in it. One of the wrong shape is left out, and fails."""
        floats = [name.removeprefix(STATE) for name, x in state.items() if _is_float(x)]
        if unknown := [name for name in read if name not in floats]:
            raise self._drawn.refuse(
                f"`read_state` gives {unknown[0]!r}, but the floats in the reference's state are {floats}"
            )
        fitting = {STATE + name: x for name, x in read.items() if x.shape == state[STATE + name].shape}
        return state | {name: model.array(x) for name, x in fitting.items()}

    def _quantized(self, declared: QuantizedState, model: StepModel, state: Arrays, noisy_states: Arrays) -> Arrays:
        """The noisy runs' large tensors, as they are once they have been stored in the declared format."""
        stored = {}
        for name, x in state.items():
            if name != UPDATE and not name.startswith(EVALUATED) and _is_float(x) and x.size >= declared.min_size:
                signed = bool((x < 0).any())
                stored[name] = model.array(rounded_runs(declared, model.tensor(noisy_states[name], x.size), signed))
        return stored

    def expected(self, factory: ReferenceFactory, steps: ParameterSteps, *, restart: bool, of_state: bool) -> Expected:
        """Run a reference exactly and with noise.

        Args:
            factory: the reference.
            steps: what it gets.
            restart: whether each step starts from the optimizer's state, and not from the reference's own.
            of_state: whether the state's tensors get budgets too, beside the update.
        """
        reference, model = self._model(factory, steps)
        with self._running(reference, model):
            state, noisy_states = self._start(model), None
            series: dict[str, Series] = {}
            for index, inputs in enumerate(steps.inputs):
                if noisy_states is None:
                    noisy_states = model.repeated(state)
                noisy_states = model.noisy(inputs, state, noisy_states)
                state = model.exact(inputs, state)
                if quantized := self._drawn.op.rule.quantized_state:
                    noisy_states |= self._quantized(quantized, model, state, noisy_states)
                if inputs.grad is None:
                    continue
                leaves = {UPDATE: UPDATE} | (model.own_leaves(state) if of_state else {})
                if not series:
                    shapes = {name: jnp.shape(state[leaf]) for name, leaf in leaves.items() if _is_float(state[leaf])}
                    series = {name: model.series(name, shape) for name, shape in shapes.items()}
                for name, each in series.items():
                    leaf = leaves[name]
                    each.add(
                        model.tensor(state[leaf], state[leaf].size), model.tensor(noisy_states[leaf], state[leaf].size)
                    )
                del state[UPDATE], noisy_states[UPDATE]
                if restart and steps.states:
                    state, noisy_states = self._restarted(model, state, steps.states[index]), None
        units = [model.unit(inputs.options) for inputs in steps.inputs if inputs.grad is not None]
        return Expected(series.pop(UPDATE), series, units, model.unmodelled())

    def changes(
        self, factory: ReferenceFactory, steps: ParameterSteps, state_dtype: torch.dtype | None = None
    ) -> list[Tensor]:
        """The parameter's exact change at each step. It restarts from the optimizer's state, if that can be read.

        With `state_dtype`, it keeps its own state in any case, and rounds its tensors to that dtype after each step.
        """
        reference, model = self._model(factory, steps)
        changes = []
        with self._running(reference, model):
            state = self._start(model)
            for index, inputs in enumerate(steps.inputs):
                state = model.exact(inputs, state)
                if inputs.grad is None:
                    continue
                changes.append(model.tensor(state.pop(UPDATE), inputs.param.numel()) * model.unit(inputs.options))
                if state_dtype:
                    tensors = {name: model.tensor(x, x.size) for name, x in state.items() if _is_float(x) and x.ndim}
                    state |= {name: model.array(x.to(state_dtype)) for name, x in tensors.items()}
                elif steps.states:
                    state = self._restarted(model, state, steps.states[index])
        return changes
