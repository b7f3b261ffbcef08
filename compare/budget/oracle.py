"""Running a reference: once for the truth, and several times with noise for the spread."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from ..op import Inputs, Op
from .bridge import to_jax, to_torch
from .noise import Noise
from .tiles import Tiling
from .verdict import Budget

Arrays = dict[str, Any]
_COMPILED_KEPT = 32


def draws_for(elements: int) -> int:
    """A small tensor needs many draws to show its spread, and can afford them."""
    return 16 if elements < 2**22 else 4


def required(function: Callable[..., Any]) -> tuple[str, ...]:
    """The names of the arguments that have no default and can be given by position."""
    parameters = inspect.signature(function).parameters.values()
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty)


def call(function: Callable[..., Any], like: Callable[..., Any], inputs: Inputs) -> Any:
    """Call with the arguments that `like` requires by position, and the others by name."""
    rest = dict(inputs)
    return function(*[rest.pop(name) for name in required(like) if name in rest], **rest)


def by_name(op: Op, result: Any) -> dict[str, Any]:
    """A kernel's or a reference's results by name, without those that are None."""
    results = tuple(result) if isinstance(result, tuple | list) else (result,)
    if len(results) != len(op.outputs):
        raise TypeError(f"expected {len(op.outputs)} result(s) ({', '.join(op.outputs)}), got {len(results)}")
    return {name: x for name, x in zip(op.outputs, results, strict=True) if x is not None}


def has_marks(function: Callable[..., Any]) -> bool:
    return "marks" in inspect.signature(function).parameters


@dataclasses.dataclass(frozen=True)
class _Form:
    """All that a reference's computation depends on beside its arrays. Equal forms share their compiled code."""

    key: Hashable
    op: Op = dataclasses.field(compare=False)
    constants: Inputs = dataclasses.field(compare=False)

    def forward(self, arrays: Arrays, noise: Noise | None) -> Arrays:
        op = self.op
        function = op.reference if noise is None else op.rounding_model or op.reference
        if noise is None:
            return by_name(op, call(function, op.reference, self.constants | arrays))
        if has_marks(function):
            return by_name(op, call(function, op.reference, self.constants | arrays | {"marks": noise}))
        # With nothing marked, a kernel may round its inputs once more, and sum along any axis in fp32.
        terms = max((n for x in arrays.values() for n in x.shape), default=1)
        rounded = {name: noise.stored(x, terms) if x.dtype == "float64" else x for name, x in arrays.items()}
        outputs = by_name(op, call(function, op.reference, self.constants | rounded))
        return {name: noise.stored(x) for name, x in outputs.items()}


def _form(op: Op, constants: Inputs) -> _Form:
    """A constant that is not plain data may change between two calls, so its form equals no other."""
    leaves = jax.tree.leaves(constants)
    plain = all(isinstance(x, bool | int | float | str | torch.dtype) for x in leaves)
    key = (id(op.reference), id(op.rounding_model), tuple(op.outputs), repr(constants)) if plain else object()
    return _Form(key, op, constants)


@functools.lru_cache(_COMPILED_KEPT)
def _results(form: _Form, differentiable: tuple[str, ...]) -> Callable[..., Arrays]:
    def evaluate(arrays: Arrays, cotangents: Arrays, noise: Noise | None) -> Arrays:
        if not differentiable:
            return form.forward(arrays, noise)
        outputs, pull_back = jax.vjp(lambda x: form.forward(arrays | x, noise), {n: arrays[n] for n in differentiable})
        return outputs | {f"d{name}": x for name, x in pull_back(cotangents)[0].items()}

    return jax.jit(evaluate)


@functools.lru_cache(_COMPILED_KEPT)
def _stages(form: _Form, reference: Callable[..., Any]) -> Callable[..., Arrays]:
    def evaluate(arrays: Arrays, given: Arrays, noise: Noise | None) -> Arrays:
        stages = reference(**form.constants, **arrays, given=given, **({} if noise is None else {"marks": noise}))
        return {name: stages[name] for name in given}

    return jax.jit(evaluate)


class Oracle:
    """An op's reference on its own copy of one case's inputs."""

    def __init__(
        self,
        op: Op,
        inputs: Inputs,
        noise: Sequence[Noise],
        tiling: Callable[[str, Sequence[int]], Tiling],
        share: bool,
    ) -> None:
        constants = {name: x for name, x in inputs.items() if not isinstance(x, Tensor)}
        constants |= {name: tuple(inputs[name].tolist()) for name in op.static if inputs.get(name) is not None}
        self._form, self._noise, self._tiling = _form(op, constants), noise, tiling
        self._arrays = {n: to_jax(x, n not in op.narrow, share) for n, x in inputs.items() if n not in constants}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        with jax.enable_x64(True):
            found = jax.eval_shape(_results(self._form, ()), self._arrays, {}, None)
        return {name: found[name].shape for name in self._form.op.outputs if name in found}

    def _budgets(self, jitted: Callable[..., Arrays], extra: Mapping[str, Tensor]) -> dict[str, Budget]:
        budgets, given = {}, {name: to_jax(x) for name, x in extra.items()}
        with jax.enable_x64(True):
            for name, x in jitted(self._arrays, given, None).items():
                if x.dtype != "float64":
                    raise TypeError(f"expected the reference to give {name} in float64, got {x.dtype}")
                budgets[name] = Budget(to_torch(x), self._tiling(name, x.shape))
            for noise in self._noise:
                for name, x in jitted(self._arrays, given, noise).items():
                    budgets[name].add(to_torch(x)[None])
        return budgets

    def results(self, cotangents: Mapping[str, Tensor], differentiable: Sequence[str]) -> dict[str, Budget]:
        """A budget for each output, and for the gradient of each differentiable input x under the name "dx"."""
        return self._budgets(_results(self._form, tuple(differentiable)), cotangents)

    def stages(self, reference: Callable[..., Any], trace: Mapping[str, Tensor]) -> dict[str, Budget]:
        """A budget for each traced tensor, computed from the kernel's own inputs to that stage."""
        return self._budgets(_stages(self._form, reference), trace)
