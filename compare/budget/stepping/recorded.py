"""A reference that is a torch optimizer. Each recorded step runs as JAX, with the traced rounding model."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from jax.typing import ArrayLike

from ...declare import OptimizerOp
from ...declare.drawn import Drawn
from .. import aten
from ..noise import SINGLE
from ..reference import Arrays
from ..traced.program import Dtypes, Program
from .recording import RecordedStep, RecordedTraining, leaf_prefix
from .reference import EVALUATED, STATE, OptimizerReference, StepInputs
from .traced import Prepared, TracedSteps

_PROGRAMS_KEPT = 64
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_SAME = 1e-6  # JAX and torch both compute in fp64, so a result that is further off than this was mistranslated.


def _inputs_of(steps: aten.Steps) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and the dtype of each input. A parameter counts as one even if a master copy overwrites it unread."""
    nodes = {name: node for name, node in steps.results.items() if name.startswith("param.")}
    nodes |= {node.args[0]: node for node in steps.nodes if node.op == "input"}
    return {name: (node.shape or (), node.dtype or torch.float32) for name, node in nodes.items()}


@functools.lru_cache(_PROGRAMS_KEPT)
def _program(steps: aten.Steps, count: int) -> Program:
    """The program of steps that take so many numbers."""
    inputs = _inputs_of(steps)
    examples = {
        name: (torch.zeros(shape).double() if dtype.is_floating_point else torch.zeros(shape, dtype=dtype)).numpy()
        for name, (shape, dtype) in inputs.items()
    }
    dtypes = Dtypes(
        tuple((name, dtype) for name, (_, dtype) in inputs.items()),
        tuple((name, node.dtype or torch.float32) for name, node in steps.results.items()),
    )

    def step(arrays: Arrays, cotangents: Arrays, numbers: Sequence[float]) -> Arrays:
        return aten.run_with_numbers(steps, arrays, numbers)

    return Program(step, dtypes, examples, {}, [np.float64(0)] * count)


def _narrowest_product(training: RecordedTraining, otherwise: torch.dtype) -> torch.dtype:
    """The dtype of its matrix products, if that is narrower than the parameter's, as in Muon."""
    nodes = (node for steps in {step.steps for step in training.steps} for node in steps.nodes)
    dtypes = [node.dtype for node in nodes if node.op in _PRODUCTS and node.dtype]
    return min([otherwise, *dtypes], key=lambda dtype: dtype.itemsize)


class RecordedSteps(TracedSteps):
    """A `StepModel` for a torch optimizer. Its state is that of all the parameters, which it may couple."""

    def __init__(
        self,
        drawn: Drawn[OptimizerOp],
        reference: OptimizerReference,
        first: StepInputs,
        position: int,
        training: RecordedTraining,
    ) -> None:
        super().__init__(drawn, reference, first, position)
        self._position, self._own, self._training = position, f"param.{position}", training
        self._level = self._level._replace(working=_narrowest_product(training, self._level.working))

    def _recorded(self, inputs: StepInputs) -> RecordedStep:
        assert inputs.whole is not None
        return self._training.steps[inputs.whole.number]

    def start(self, first_grads: Callable[[], Sequence[ArrayLike]]) -> Arrays:
        return {name: self.array(x) for name, x in self._training.first_state.items()}

    @functools.cached_property
    def _changing_shape(self) -> set[str]:
        shapes = {(name, x.shape) for step in self._training.steps for name, x in step.exact.items()}
        names = [name for name, _ in shapes]
        return {name for name in names if names.count(name) > 1}

    def own_leaves(self, state: Arrays) -> dict[str, str]:
        prefix, evaluated = leaf_prefix(self._position), f"{EVALUATED}.{self._position}"
        own = [name for name in state if name.startswith(prefix) and name not in self._changing_shape]
        leaves = {STATE + name.removeprefix(prefix): name for name in own}
        if evaluated in state:
            leaves[EVALUATED] = evaluated
        return leaves

    def _prepared(self, inputs: StepInputs, state: Arrays) -> Prepared:
        assert inputs.whole is not None
        recorded, tensors = self._recorded(inputs), inputs.whole.tensors()
        names = _inputs_of(recorded.steps)
        arrays = {name: self.array(tensors[name]) if name in tensors else state[name] for name in names}
        params = tuple((name, tensors[name].dtype) for name in names if name.startswith("param."))
        program, numbers = _program(recorded.steps, len(recorded.numbers)), list(map(np.float64, recorded.numbers))
        return Prepared(program, arrays, numbers, params)

    def _noisy_floats(self, inputs: StepInputs, step: Prepared) -> object:
        recorded, errors = self._recorded(inputs), self._option_errors - 1
        pairs = enumerate(zip(recorded.numbers, recorded.errors, strict=True))
        return [x * (1 + size / SINGLE * errors[i % len(errors)]) for i, (x, size) in pairs]

    def check_translation(self, steps: Sequence[StepInputs]) -> None:
        """Hold each different step, as JAX runs it, to what torch computes in fp64 from the same values."""
        state, checked = self.start(list), set()
        for inputs in steps:
            recorded = self._recorded(inputs)
            exact = {name: self.array(x) for name, x in recorded.exact.items()}
            if recorded.steps not in checked:
                checked.add(recorded.steps)
                program, arrays, numbers, _ = self._prepared(inputs, state)
                for name, x in program.exact(arrays, {}, numbers).items():
                    got, wanted = (
                        np.nan_to_num(np.asarray(y, np.float64), posinf=0, neginf=0) for y in (x, exact[name])
                    )
                    if np.linalg.norm(got - wanted) > _SAME * np.linalg.norm(wanted):
                        raise RuntimeError(
                            f"run as JAX, the reference's step gives another {name} than it does in torch"
                        )
            state |= exact
