"""An optimizer's step with noise wherever its jaxpr shows that eager code rounds."""

import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import torch
from jax.typing import ArrayLike
from torch import Tensor

from ...declare import OptimizerOp
from ...declare.drawn import Drawn
from ...declare.optimizer import Options
from ..allowance import TIE_ROOM
from ..bridge import in_fp64_on
from ..noise import SINGLE
from ..reference import Arrays
from ..tiles import Tiling
from ..traced.program import Dtypes, Program
from ..traced.rounding import TIE_GAIN, Level
from .model import Tree
from .reference import (
    NOISY_RUNS,
    STATE,
    UPDATE,
    OptimizerReference,
    OptionSplit,
    StepInputs,
    machine_constants,
    named_leaves,
)
from .series import EagerSeries, Series, Ties, axes_of

_DRAWS = "draws."  # The names of the random inputs start with this.
_OPTION_ERRORS = 64  # So many floats among the options get errors of their own.


class CompiledStep(NamedTuple):
    program: Program
    split: OptionSplit


class Prepared(NamedTuple):
    """A step that is ready to run."""

    program: Program
    arrays: Arrays  # the inputs of the exact run
    floats: object  # a tree of the numbers that the program takes beside them
    params: tuple[tuple[str, torch.dtype], ...]  # The parameters that it moves. Each is an input and a result.


class _Taken(NamedTuple):
    """What is kept of a step, to look into its near ties later."""

    step: Prepared
    noisy_states: Arrays
    seeds: np.ndarray


def held_in(x: np.ndarray, param: Tensor) -> torch.dtype:
    """The dtype in which an optimizer holds one of the reference's arrays. A scalar such as a count has fp32."""
    if x.dtype.kind != "f":
        return torch.int64
    return torch.float32 if param.ndim and not x.ndim else param.dtype


class TracedSteps:
    """A `StepModel` for a reference without marks. Its arrays are numpy's: they are small, and steps are many."""

    device = "cpu"
    _own = "param"  # the name of the judged parameter, among the inputs and the results of a program

    def __init__(
        self, drawn: Drawn[OptimizerOp], reference: OptimizerReference, first: StepInputs, position: int
    ) -> None:
        self._drawn, self._reference, self._first = drawn, reference, first
        working = drawn.op.rule.matmul_dtype_for(first.options, first.param)
        self._level = Level(working, drawn.case.tf32, drawn.on_tensor_cores, eager=True)
        self._seed = zlib.crc32(f"{drawn.seed} {drawn.case.name} p{position}".encode())
        self._generator = np.random.default_rng(self._seed)
        # A kernel gets its options in fp32, so each noisy run has them slightly off, in the same way at every step.
        self._option_errors = 1 + SINGLE * self._generator.uniform(-1, 1, (_OPTION_ERRORS, NOISY_RUNS))
        self._numbers = itertools.count()
        self._taken: list[_Taken] = []  # the steps in which the parameter had a gradient

    def array(self, x: Tensor | ArrayLike) -> np.ndarray:
        if isinstance(x, Tensor):
            return (x.double() if x.is_floating_point() else x).cpu().numpy()
        x = np.asarray(x)
        return x.astype(np.float64) if jax.numpy.issubdtype(x.dtype, np.floating) else x

    def tensor(self, x: ArrayLike, elements: int) -> Tensor:
        return torch.from_numpy(np.array(x))

    def repeated(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: np.broadcast_to(x, (NOISY_RUNS, *np.shape(x))), tree)

    def unit(self, options: Options) -> float:
        return 1.0

    def start(self, first_grads: Callable[[], Sequence[ArrayLike]]) -> Arrays:
        first, reference = self._first, self._reference
        arguments = first.options | reference.asked_for(machine_constants(first.param.dtype))
        state, self._layout = reference.start(self.array(first.param), arguments, first_grads)
        return {name: self.array(x) for name, x in state.items()}

    def own_leaves(self, state: Arrays) -> dict[str, str]:
        return {name: name for name in state}

    def _prepared(self, inputs: StepInputs, state: Arrays) -> Prepared:
        draws, draws_tree = named_leaves(_DRAWS, inputs.draws), jax.tree.structure(inputs.draws)
        given = {"param": inputs.param, "grad": inputs.grad, **draws}
        arrays = state | {name: self.array(x) for name, x in given.items()}
        held = {name: held_in(x, inputs.param) for name, x in arrays.items()}
        held |= {name: x.dtype for name, x in draws.items() if isinstance(x, Tensor)}
        dtypes, draw_names = tuple(held.items()), list(draws)
        reference, layout = self._reference, self._layout
        constants = reference.asked_for(machine_constants(inputs.param.dtype))

        def compile_step(split: OptionSplit) -> CompiledStep:
            def step(arrays: Arrays, cotangents: Arrays, floats: Options) -> Arrays:
                own_draws = jax.tree.unflatten(draws_tree, [arrays[name] for name in draw_names])
                change, new_state = reference.step(
                    split.joined(floats) | constants, arrays["param"], arrays["grad"], layout.rebuilt(arrays), own_draws
                )
                return {"param": arrays["param"] + change, **new_state}

            return CompiledStep(Program(step, Dtypes(dtypes, dtypes), arrays, {}, split.floats(split.options)), split)

        kind = ("traced", layout, draws_tree, dtypes, tuple(x.shape for x in arrays.values()))
        program, split = reference.compiled(inputs.options, kind, compile_step)
        return Prepared(program, arrays, split.floats(inputs.options), (("param", inputs.param.dtype),))

    def _results(self, step: Prepared, outputs: Arrays, before: Arrays) -> Arrays:
        """The update and the new state, from a program's outputs. A leaf that the step leaves out stays as it was."""
        outputs = jax.device_get(outputs)
        results = before | {name: x for name, x in outputs.items() if name.startswith(STATE)}
        if self._own in outputs:
            results[UPDATE] = outputs[self._own] - step.arrays[self._own]
        return results

    def exact(self, inputs: StepInputs, state: Arrays) -> Arrays:
        step = self._prepared(inputs, state)
        return self._results(step, step.program.exact(step.arrays, {}, step.floats), state)

    def _rounded_once_more(self, param: np.ndarray, dtype: torch.dtype) -> np.ndarray:
        """An optimizer may round the parameter once more: in its decay, at random, or from a master copy."""
        bound = np.where(param != 0, torch.finfo(dtype).eps / 2 * np.exp2(np.frexp(param)[1] - 1), 0)
        return param + bound * self._generator.uniform(-1, 1, (NOISY_RUNS, *param.shape))

    def _noisy_floats(self, inputs: StepInputs, step: Prepared) -> object:
        leaves, tree = jax.tree.flatten(step.floats)
        return jax.tree.unflatten(tree, [x * self._option_errors[i % _OPTION_ERRORS] for i, x in enumerate(leaves)])

    def noisy(self, inputs: StepInputs, state: Arrays, noisy_states: Arrays) -> Arrays:
        step = self._prepared(inputs, state)
        seeds = np.random.SeedSequence([self._seed, next(self._numbers)]).generate_state(NOISY_RUNS)
        read_states = {name: x for name, x in noisy_states.items() if name in step.arrays}
        if inputs.grad is not None:
            self._taken.append(_Taken(step, read_states, seeds))

        deciding = self.repeated(step.arrays)  # Every run makes its choices, such as a sign, from the exact values.
        if inputs.noisy_draws:
            stacked = jax.tree.map(lambda *each: np.stack([self.array(x) for x in each]), *inputs.noisy_draws)
            deciding |= named_leaves(_DRAWS, stacked)
        params = {name: self._rounded_once_more(step.arrays[name], dtype) for name, dtype in step.params}
        runs = deciding | read_states | params
        outputs = step.program.noisy_from(self._level, seeds, runs, deciding, self._noisy_floats(inputs, step))
        return self._results(step, outputs, noisy_states)

    def _slack(self, index: int) -> Tensor:
        """How far near ties, such as a sign's, can move each element of the update in one of the steps taken."""
        (program, arrays, floats, _), noisy_states, seeds = self._taken[index]
        exact = self.repeated(arrays)
        errors = {name: x - exact[name] for name, x in noisy_states.items() if x.dtype.kind == "f"}
        moved = np.zeros(arrays[self._own].shape)
        with in_fp64_on(self.device), self._reference.current():
            truth = program.exact(arrays, {}, floats)[self._own]
            for gain, own_seeds in ((TIE_GAIN, seeds), (-TIE_GAIN, ~seeds)):
                deciding = exact | {name: exact[name] + gain * x for name, x in errors.items()}
                runs = program.tied_from(self._level, own_seeds, exact, deciding, self.repeated(floats))[self._own]
                moved = np.maximum(moved, np.nan_to_num(np.abs(np.asarray(runs) - np.asarray(truth))).max(0))
        return TIE_ROOM * torch.as_tensor(moved)

    def series(self, name: str, shape: tuple[int, ...]) -> Series:
        tiling = Tiling(shape, axes_of(self._drawn, name), self._drawn.op.tile, pooled=True)
        ties = Ties(lambda index: self._taken[index].step.program.has_choices, self._slack)
        return EagerSeries(tiling, ties if name == UPDATE else None)

    def unmodelled(self) -> list[str]:
        return self._taken[0].step.program.unmodelled
