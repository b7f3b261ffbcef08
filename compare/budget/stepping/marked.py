"""An optimizer's step with noise at the points that its reference marks."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.typing import ArrayLike
from torch import Tensor

from ...declare import OptimizerOp
from ...declare.drawn import Drawn
from ...declare.optimizer import Options
from ...declare.randomness import Draws
from .. import disk_cache
from ..bridge import to_jax, to_torch
from ..noise import Noise
from ..oracle import noise_for
from ..reference import Arrays, name_of
from ..tiles import Tiling
from .model import Tree
from .reference import NOISY_RUNS, UPDATE, OptimizerReference, OptionSplit, StateLayout, StepInputs, machine_constants
from .series import Series, axes_of

# A CPU judges so few elements sooner than a GPU does, where the judge also waits for the other workers.
_FEW_ELEMENTS = 2**14


class _Shared(NamedTuple):
    """The arguments of a step that all its runs share. The dtype is among them, so it costs no compiling."""

    param: Array
    grad: Array
    unit: float
    floats: Options
    constants: dict[str, object]


class _CompiledStep(NamedTuple):
    exact: Callable[..., Arrays]
    noisy: Callable[..., Arrays]
    split: OptionSplit


@jax.jit
def _stacked(trees: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@jax.jit
def _repeated(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (NOISY_RUNS, *jnp.shape(x))), tree)


def _jitted(reference: OptimizerReference, layout: StateLayout, split: OptionSplit) -> _CompiledStep:
    def step(shared: _Shared, state: Arrays, draws: Draws, marks: dict[str, Noise]) -> Arrays:
        arguments = split.joined(shared.floats) | shared.constants | marks
        change, state = reference.step(arguments, shared.param, shared.grad, layout.rebuilt(state), draws)
        return {UPDATE: change / shared.unit, **state}

    key = (None if reference.eval_params else name_of(reference.factory), split.key, layout)
    return _CompiledStep(
        disk_cache.jit(step, "step", *key), disk_cache.jit(jax.vmap(step, (None, 0, 0, 0)), "steps", *key), split
    )


class MarkedSteps:
    """A `StepModel` for a reference that takes `marks`. It runs where a function's reference would, so at any size."""

    def __init__(
        self, drawn: Drawn[OptimizerOp], reference: OptimizerReference, first: StepInputs, errors_add_up: bool
    ) -> None:
        """With `errors_add_up`, the values that are marked `alike` round the same way at every step."""
        self._drawn, self._reference, self.device = drawn, reference, drawn.judged_on
        self._first = first

        def noise(dtype: torch.dtype) -> Noise:
            runs = [dataclasses.replace(run, adds_up=errors_add_up) for run in noise_for(drawn, NOISY_RUNS, dtype)]
            return jax.tree.map(lambda *leaves: np.stack(leaves), *runs)

        matmul_dtype = drawn.op.rule.matmul_dtype_for(first.options, first.param)
        self._marks = reference.asked_for({"marks": noise(first.param.dtype), "matmul_marks": noise(matmul_dtype)})

    def array(self, x: Tensor | ArrayLike) -> ArrayLike:
        if isinstance(x, Tensor):
            return to_jax(x.to(self.device))
        if isinstance(x, Array) and jnp.issubdtype(x.dtype, jnp.floating):
            return x.astype(jnp.float64)
        return x

    def tensor(self, x: ArrayLike, elements: int) -> Tensor:
        return to_torch(jnp.asarray(x), torch.device("cpu") if elements <= _FEW_ELEMENTS else None)

    def repeated(self, tree: Tree) -> Tree:
        return _repeated(tree)

    def unit(self, options: Options) -> float:
        """The update is the direction of descent, which a kernel rounds before it multiplies by lr."""
        return -float(options.get("lr") or 1.0)

    def start(self, first_grads: Callable[[], Sequence[ArrayLike]]) -> Arrays:
        first, reference = self._first, self._reference
        arguments = first.options | reference.asked_for(machine_constants(first.param.dtype))
        state, self._layout = reference.start(self.array(first.param), arguments, first_grads)
        return {name: self.array(x) for name, x in state.items()}

    def own_leaves(self, state: Arrays) -> dict[str, str]:
        return {name: name for name in state}

    def _shared(self, inputs: StepInputs, split: OptionSplit) -> _Shared:
        assert inputs.grad is not None
        param, grad = (to_jax(x.to(self.device)) for x in (inputs.param, inputs.grad))
        constants = self._reference.asked_for(machine_constants(inputs.param.dtype))
        return _Shared(param, grad, self.unit(inputs.options), split.floats(inputs.options), constants)

    def _compiled(self, inputs: StepInputs, state: Arrays, draws: Draws) -> _CompiledStep:
        def compile_step(split: OptionSplit) -> _CompiledStep:
            step = _jitted(self._reference, self._layout, split)
            step.exact(self._shared(inputs, split), state, draws, {})  # It raises if the reference branches on a float.
            return step

        return self._reference.compiled(inputs.options, ("marked", self._layout), compile_step)

    def exact(self, inputs: StepInputs, state: Arrays) -> Arrays:
        draws = jax.tree.map(self.array, inputs.draws)
        step = self._compiled(inputs, state, draws)
        return step.exact(self._shared(inputs, step.split), state, draws, {})

    def noisy(self, inputs: StepInputs, state: Arrays, noisy_states: Arrays) -> Arrays:
        draws = jax.tree.map(self.array, inputs.draws)
        step = self._compiled(inputs, state, draws)
        if inputs.noisy_draws:
            draws = _stacked(jax.tree.map(self.array, list(inputs.noisy_draws)))
        else:
            draws = _repeated(draws)
        return step.noisy(self._shared(inputs, step.split), noisy_states, draws, self._marks)

    def series(self, name: str, shape: tuple[int, ...]) -> Series:
        return Series(Tiling(shape, axes_of(self._drawn, name), self._drawn.op.tile))

    def unmodelled(self) -> list[str]:
        return []
