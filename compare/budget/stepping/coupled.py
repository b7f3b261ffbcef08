"""A reference in which one parameter's update depends on the others, as under a global norm or a shared step size.

It gets lists: of the parameters that have a gradient, and of their gradients. It still runs once for each parameter,
with the options of that parameter's group, and only that parameter's results are judged.
"""

import warnings
from collections.abc import Callable, Sequence

import jax
import numpy as np
import torch
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import ArrayLike

from ...declare import OptimizerOp
from ...declare.drawn import Drawn
from ...declare.optimizer import Options, ReferenceFactory
from ..bridge import in_fp64_on
from ..reference import Arrays
from ..traced.program import Dtypes, Program
from .reference import EVALUATED, STATE, OptimizerReference, OptionSplit, StepInputs, machine_constants, named_leaves
from .traced import CompiledStep, Prepared, TracedSteps, held_in

_PROBED_STEPS = 3  # A shared step size may first act two steps after the gradient that changed it.


def couples_parameters(factory: ReferenceFactory, options: Options) -> bool:
    """Whether the graph of one parameter's update reads another parameter or its gradient, whatever their values."""
    reference = OptimizerReference(factory)

    def first_update(first: jax.Array, second: jax.Array) -> jax.Array:
        init, update = reference.functions(options | reference.asked_for(machine_constants(torch.float32)))
        values = [first, second]
        state = init(values, first_grads=values) if reference.wants_first_grads(init) else init(values)
        for _ in range(_PROBED_STEPS):
            (of_first, _), state = update(values, state, values)
        return of_first

    with in_fp64_on("cpu"), reference.current(), warnings.catch_warnings(action="ignore"):
        try:
            traced = jax.make_jaxpr(first_update)(np.ones((2, 3)), np.ones((3, 4)))
        except Exception:  # It takes one array only. Any other mistake in it shows when it gets that.
            return False
    _, (_, reads_second) = dce_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars))
    return reads_second


class _PerParameter:
    """The lists in a state that have an entry for each parameter. All else in it is shared."""

    def __init__(self, count: int) -> None:
        self._count = count

    def _is_one(self, node: object) -> bool:
        return isinstance(node, list) and len(node) == self._count

    def mapped(self, change: Callable[[list[object]], object], state: object) -> object:
        return jax.tree.map(lambda node: change(node) if self._is_one(node) else node, state, is_leaf=self._is_one)

    def owners(self, state: object) -> dict[str, int]:
        """The parameter that each leaf in those lists belongs to, by the leaf's name."""

        def positions(entries: list[object]) -> list[object]:
            return [jax.tree.map(lambda _, i=i: str(i), entry) for i, entry in enumerate(entries)]

        labels = named_leaves(STATE, self.mapped(positions, state))
        return {name: int(label) for name, label in labels.items() if isinstance(label, str)}


class CoupledSteps(TracedSteps):
    """A `StepModel` for a reference that couples parameters. Its state is that of them all."""

    def __init__(
        self, drawn: Drawn[OptimizerOp], reference: OptimizerReference, steps: Sequence[StepInputs], position: int
    ) -> None:
        super().__init__(drawn, reference, steps[0], position)
        self._position, self._own = position, f"param.{position}"
        wholes = [inputs.whole for inputs in steps if inputs.whole]
        # As in torch, a parameter's state starts from the value that it has at its first gradient.
        self._starts = [
            next((whole.params[i] for whole in wholes if whole.grads[i] is not None), param)
            for i, param in enumerate(wholes[0].params)
        ]
        self._lists = _PerParameter(len(self._starts))

    def start(self, first_grads: Callable[[], Sequence[ArrayLike]]) -> Arrays:
        arguments = self._first.options | self._reference.asked_for(machine_constants(self._first.param.dtype))
        state, self._layout = self._reference.start([self.array(x) for x in self._starts], arguments, first_grads)
        self._owners = self._lists.owners(self._layout.rebuilt(state))
        self._owners |= {f"{EVALUATED}.{i}": i for i in range(len(self._starts))}
        return {name: self.array(x) for name, x in state.items()}

    def own_leaves(self, state: Arrays) -> dict[str, str]:
        own = [name for name in state if self._owners.get(name) == self._position]
        return {name.removesuffix(f".{self._position}"): name for name in own}

    def _members(self, inputs: StepInputs, state: Arrays) -> tuple[int, ...]:
        """The parameters that the reference gets. Where it joins them into one array, none can be left out."""
        assert inputs.whole is not None
        if any(x.size > 1 and name not in self._owners for name, x in state.items()):
            return tuple(range(len(self._starts)))
        return tuple(i for i, grad in enumerate(inputs.whole.grads) if grad is not None)

    def _step(self, members: tuple[int, ...], arguments: Options, arrays: Arrays) -> Arrays:
        """The new values of these parameters, of their leaves of the state, and of the shared leaves."""

        def of_members(state: object) -> object:
            return self._lists.mapped(lambda entries: [entries[i] for i in members], state)

        params, grads = ([arrays[f"{kind}.{i}"] for i in members] for kind in ("param", "grad"))
        _, update = self._reference.functions(arguments)
        changes, state = update(grads, of_members(self._layout.rebuilt(arrays)), params)
        moved = [param + change for param, change in zip(params, changes, strict=True)]
        names = jax.tree.leaves(of_members(jax.tree.unflatten(self._layout.tree, self._layout.names)))
        results = dict(zip(names, jax.tree.leaves(state), strict=True))
        results |= {f"param.{i}": x for i, x in zip(members, moved, strict=True)}
        if eval_params := self._reference.eval_params:
            results |= {f"{EVALUATED}.{i}": x for i, x in zip(members, eval_params(state, moved), strict=True)}
        return results

    def _prepared(self, inputs: StepInputs, state: Arrays) -> Prepared:
        whole, members = inputs.whole, self._members(inputs, state)
        assert whole is not None
        arrays = dict(state)
        held = {name: held_in(x, whole.params[self._owners.get(name, self._position)]) for name, x in state.items()}
        for i in members:
            param, grad = whole.params[i], whole.grads[i]
            for name, x in ((f"param.{i}", param), (f"grad.{i}", torch.zeros_like(param) if grad is None else grad)):
                arrays[name], held[name] = self.array(x), param.dtype
        dtypes, constants = tuple(held.items()), self._reference.asked_for(machine_constants(inputs.param.dtype))

        def compile_step(split: OptionSplit) -> CompiledStep:
            def step(arrays: Arrays, cotangents: Arrays, floats: Options) -> Arrays:
                return self._step(members, split.joined(floats) | constants, arrays)

            return CompiledStep(Program(step, Dtypes(dtypes, dtypes), arrays, {}, split.floats(split.options)), split)

        kind = ("coupled", self._layout, dtypes, tuple(x.shape for x in arrays.values()), repr(constants))
        program, split = self._reference.compiled(inputs.options, kind, compile_step)
        params = tuple((f"param.{i}", whole.params[i].dtype) for i in members)
        return Prepared(program, arrays, split.floats(inputs.options), params)
