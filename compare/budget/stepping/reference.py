"""Calling an optimizer's reference, and deciding which of its options are compiled into a step."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import torch
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike
from torch import Tensor

from ...declare.optimizer import EvalParams, Options, ParamGroup, ReferenceFactory
from ...declare.randomness import Draws
from ..reference import Arrays, current, epoch

NOISY_RUNS = 16
UPDATE = "update"  # the name of the parameter's change, among the results of a step
STATE = "state."  # The names of all other results start with this.
EVALUATED = STATE + "evaluated"  # the parameter's value after `eval()`. No step reads it.
_COMPILED_KEPT = 64
Compiled = TypeVar("Compiled")
Params = ArrayLike | list[ArrayLike]  # A reference that couples parameters gets a list of them.


class WholeStep(NamedTuple):
    """One step of all the parameters, for a reference that takes them together."""

    number: int
    arguments: Options  # those that the constructor got
    params: Sequence[Tensor]
    grads: Sequence[Tensor | None]
    options: Sequence[Options]
    groups: Sequence[ParamGroup]  # those that the optimizer has by now, in its order

    def tensors(self) -> dict[str, Tensor]:
        """The parameters as `param.I`, and the gradients that there are as `grad.I`."""
        params = {f"param.{i}": param for i, param in enumerate(self.params)}
        return params | {f"grad.{i}": grad for i, grad in enumerate(self.grads) if grad is not None}


class StepInputs(NamedTuple):
    """What the reference gets for one step of one parameter."""

    param: Tensor  # as the optimizer had it before the step
    grad: Tensor | None  # It is None only beside `whole`, in a step that moves other parameters.
    options: Options
    draws: Draws = None
    noisy_draws: Sequence[Draws] = ()  # one for each noisy run, if the optimizer's own draws are not known
    whole: WholeStep | None = None


def named_leaves(prefix: str, tree: object) -> Arrays:
    """A tree's leaves, each named by its path."""
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    return {prefix + jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def machine_constants(dtype: torch.dtype) -> Options:
    """The constants of a parameter's dtype that a reference may ask for, by naming them among its arguments."""
    return {"machine_eps": torch.finfo(dtype).eps, "machine_tiny": torch.finfo(dtype).tiny}


class StateLayout(NamedTuple):
    """How to rebuild the reference's state from its named leaves."""

    names: tuple[str, ...]
    tree: PyTreeDef

    def rebuilt(self, arrays: Arrays) -> object:
        return jax.tree.unflatten(self.tree, [arrays[name] for name in self.names])


class OptimizerReference:
    """An op's reference, or one of its variants or forms."""

    def __init__(
        self, factory: ReferenceFactory, not_for_update: Sequence[str] = (), eval_params: EvalParams | None = None
    ) -> None:
        self.factory, self._not_for_update, self.eval_params = factory, not_for_update, eval_params
        self._function = factory.func if isinstance(factory, functools.partial) else factory
        self._arguments = inspect.signature(factory).parameters

    @property
    def is_marked(self) -> bool:
        return "marks" in self._arguments

    def current(self) -> AbstractContextManager[object]:
        """The context in which to trace and call it."""
        return current(self._function)

    def asked_for(self, offered: Mapping[str, object]) -> dict[str, object]:
        """Those of the offered arguments that the reference names."""
        return {name: x for name, x in offered.items() if name in self._arguments}

    def functions(self, arguments: Options) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """The pair `(init, update)` for these arguments."""
        made = self.factory(**arguments)
        return (made.init, made.update) if hasattr(made, "init") else made

    @staticmethod
    def wants_first_grads(init: Callable[..., object]) -> bool:
        return "first_grads" in inspect.signature(init).parameters

    def start(
        self, param: Params, arguments: Options, first_grads: Callable[[], Sequence[ArrayLike]]
    ) -> tuple[Arrays, StateLayout]:
        """The state that a parameter starts with. `first_grads` is called only if `init` asks for them."""
        init, _ = self.functions(arguments)
        if self.wants_first_grads(init):
            state = init(param, first_grads=first_grads())
        else:
            state = init(param)
        leaves = named_leaves(STATE, state)
        layout = StateLayout(tuple(leaves), jax.tree.structure(state))
        return leaves | (self.evaluated(param) if self.eval_params else {}), layout

    @staticmethod
    def evaluated(values: Params) -> Arrays:
        """Name what `eval_params` gives, as leaves beside those of the state."""
        return named_leaves(f"{EVALUATED}." if isinstance(values, list) else EVALUATED, values)

    def step(
        self, arguments: Options, param: ArrayLike, grad: ArrayLike, state: object, draws: Draws
    ) -> tuple[jax.Array, Arrays]:
        """The parameter's change in one step, and the leaves of its new state."""
        _, update = self.functions(arguments)
        extra_args = {} if draws is None else {"draws": draws}
        change, state = update(grad, state, param, **extra_args)
        leaves = named_leaves(STATE, state)
        if self.eval_params:
            leaves |= self.evaluated(self.eval_params(state, param + change))
        return change, leaves

    def compiled(self, options: Options, kind: Hashable, compile_step: Callable[["OptionSplit"], Compiled]) -> Compiled:
        """The step for these options, from the cache or else from `compile_step`. `kind` is all else it depends on.

        Float options are arguments of the step, so that a scheduler costs no compiling. If the reference branches on
        one, tracing raises. It is then compiled for each value of the options but lr, or failing that, of all.
        """
        options = {name: x for name, x in sorted(options.items()) if name not in self._not_for_update}
        names = frozenset(options)
        splits = [OptionSplit(options, fixed) for fixed in (frozenset[str](), names - {"lr"}, names)]

        def key(split: OptionSplit) -> Hashable:
            return self.factory, self.eval_params, epoch(self._function), kind, split.key

        for split in splits:
            if (known := _compiled_steps.get(key(split))) is not None:
                return known
        for split in splits:
            try:
                step = _compiled_steps[key(split)] = compile_step(split)
                break
            except jax.errors.JAXTypeError:
                if split is splits[-1]:
                    raise
        if len(_compiled_steps) > _COMPILED_KEPT:
            del _compiled_steps[next(iter(_compiled_steps))]
        return step


_compiled_steps: dict[Hashable, Any] = {}


class OptionSplit(NamedTuple):
    """Options, split into the floats that a compiled step takes as arguments, and the rest, which are built into it."""

    options: Options  # as they were when the step was compiled
    fixed: frozenset[str]  # These are built in even if they are floats.

    @property
    def key(self) -> str:
        """Two splits with the same key can share one compiled step."""

        def blanked(option: object) -> object:
            return jax.tree.map(lambda x: float if isinstance(x, float) else x, option)

        return repr({name: x if name in self.fixed else blanked(x) for name, x in self.options.items()})

    def floats(self, options: Options) -> Options:
        """The step's argument for these options. It has None in the place of whatever is not a float."""
        free = {name: options[name] for name in self.options if name not in self.fixed}
        return jax.tree.map(lambda x: np.float64(x) if isinstance(x, float) else None, free)

    def joined(self, floats: Options) -> Options:
        """All the options, from the step's argument."""
        free = {name: self.options[name] for name in floats}
        return self.options | jax.tree.map(
            lambda new, old: old if new is None else new, floats, free, is_leaf=lambda x: x is None
        )
