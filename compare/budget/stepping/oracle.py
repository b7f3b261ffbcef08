"""The reference's side of one training.

At each step the reference starts from the parameter that the optimizer really had. Its state is its own, so that each
noisy run's errors add up as an optimizer's do, unless it is restarted from the optimizer's state.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.typing import ArrayLike
from torch import Tensor

from ...declare import OptimizerOp
from ...declare.drawn import Drawn
from ...declare.optimizer import Options, ReferenceFactory
from ..bridge import in_fp64_on
from ..reference import Arrays
from .marked import MarkedSteps
from .model import StepModel
from .reference import STATE, UPDATE, OptimizerReference, StateLayout, StepInputs, machine_constants
from .series import Series
from .traced import TracedSteps


class ParameterSteps(NamedTuple):
    """The steps in which one parameter had a gradient."""

    name: str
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


class TrainingOracle:
    """It runs an op's reference, or a variant or form of that, over the steps of one parameter at a time."""

    def __init__(self, drawn: Drawn[OptimizerOp], first_grads: Sequence[Tensor]) -> None:
        """`first_grads` are those of all the parameters in the training's first step."""
        self._drawn, self._first_grads = drawn, first_grads
        self._converted_grads: dict[type, list[ArrayLike]] = {}

    def _model(self, factory: ReferenceFactory, steps: ParameterSteps) -> tuple[OptimizerReference, StepModel]:
        reference, first = OptimizerReference(factory, self._drawn.op.rule.not_for_update), steps.inputs[0]
        if reference.is_marked:
            return reference, MarkedSteps(self._drawn, reference, first, errors_add_up=steps.states is None)
        return reference, TracedSteps(self._drawn, reference, first, steps.name)

    @staticmethod
    @contextlib.contextmanager
    def _running(reference: OptimizerReference, model: StepModel) -> Iterator[None]:
        with in_fp64_on(model.device), reference.current():
            yield

    def _start(self, reference: OptimizerReference, model: StepModel, first: StepInputs) -> tuple[Arrays, StateLayout]:
        def first_grads() -> list[ArrayLike]:
            if type(model) not in self._converted_grads:
                self._converted_grads[type(model)] = [model.array(grad) for grad in self._first_grads]
            return self._converted_grads[type(model)]

        arguments = first.options | reference.asked_for(machine_constants(first.param.dtype))
        state, layout = reference.start(model.array(first.param), arguments, first_grads)
        return {name: model.array(x) for name, x in state.items()}, layout

    def _restarted(self, model: StepModel, state: Arrays, read: Mapping[str, Tensor]) -> Arrays:
        """The reference's state with the optimizer's tensors in it. One of the wrong shape is left out, and fails."""
        floats = [name.removeprefix(STATE) for name, x in state.items() if _is_float(x)]
        if unknown := [name for name in read if name not in floats]:
            raise self._drawn.refuse(
                f"`read_state` gives {unknown[0]!r}, but the floats in the reference's state are {floats}"
            )
        fitting = {STATE + name: x for name, x in read.items() if x.shape == state[STATE + name].shape}
        return state | {name: model.array(x) for name, x in fitting.items()}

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
            state, layout = self._start(reference, model, steps.inputs[0])
            noisy_states = None
            for index, inputs in enumerate(steps.inputs):
                if noisy_states is None:
                    noisy_states = model.repeated(state)
                noisy_states = model.noisy(inputs, layout, state, noisy_states)
                state = model.exact(inputs, layout, state)
                if index == 0:
                    names = [name for name, x in state.items() if name == UPDATE or (of_state and _is_float(x))]
                    series = {name: model.series(name, jnp.shape(state[name])) for name in names}
                for name, each in series.items():
                    size = state[name].size
                    each.add(model.tensor(state[name], size), model.tensor(noisy_states[name], size))
                del state[UPDATE], noisy_states[UPDATE]
                if restart and steps.states:
                    state, noisy_states = self._restarted(model, state, steps.states[index]), None
        units = [model.unit(inputs.options) for inputs in steps.inputs]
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
            state, layout = self._start(reference, model, steps.inputs[0])
            for index, inputs in enumerate(steps.inputs):
                state = model.exact(inputs, layout, state)
                changes.append(model.tensor(state.pop(UPDATE), inputs.param.numel()) * model.unit(inputs.options))
                if state_dtype:
                    tensors = {name: model.tensor(x, x.size) for name, x in state.items() if _is_float(x) and x.ndim}
                    state |= {name: model.array(x.to(state_dtype)) for name, x in tensors.items()}
                elif steps.states:
                    state = self._restarted(model, state, steps.states[index])
        return changes


def couples_parameters(factory: ReferenceFactory, options: Options) -> bool:
    """Whether one parameter's update depends on another's gradient, as it does under a global norm."""
    reference, values = OptimizerReference(factory), np.arange(1.0, 7).reshape(2, 3)
    with in_fp64_on("cpu"), reference.current():
        init, update = reference.functions(options | reference.asked_for(machine_constants(torch.float32)))

        @jax.jit
        def first_update(size_of_second: float) -> jax.Array:
            state = init([values, values])
            for size in (1.0, size_of_second):
                updates, state = update([values, values * size], state, [values, values])
            return updates[0]

        try:
            return not np.array_equal(first_update(1.0), first_update(1e6), equal_nan=True)
        except (TypeError, AttributeError):  # It takes one array only, and so can couple none.
            return False
