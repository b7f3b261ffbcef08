"""A JAX model as one list of equations, with an equation at each module's boundary."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import batching

from ...budget.reference import current, forget_references
from ...declare import tree
from ...dumps.describing import positional_names
from ..calls import RETURNED
from ..values import places, plain_values
from .structure import Structure, branches_of, is_array, is_module

# It changes nothing. Its first operand is a spare one, so that it always has a result.
BOUNDARY = core.Primitive("module_boundary")
BOUNDARY.multiple_results = True
BOUNDARY.def_abstract_eval(lambda *avals, number: avals)


def _batched(arrays: Sequence[Array], axes: Sequence[int | None], number: int) -> tuple[Any, list[int | None]]:
    """Each vmap puts its axis first, so the equation has the shapes that a model in torch would have."""
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
    return BOUNDARY.bind(*moved, number=number), [axis if axis is None else 0 for axis in axes]


batching.primitive_batchers[BOUNDARY] = _batched


class Boundary(NamedTuple):
    """What a boundary's equation stands for."""

    name: str
    kind: str
    is_entry: bool
    paths: list[str]  # of its operands after the first
    plain: dict[str, object]


class Trace(NamedTuple):
    """The model's equations. Its inputs are the weights and then the batch's arrays, each sorted by name."""

    jaxpr: Any
    boundaries: dict[int, Boundary]

    def boundary(self, eqn: Any) -> Boundary | None:
        return self.boundaries[eqn.params["number"]] if eqn.primitive is BOUNDARY else None


def _identity(node: object) -> object:
    """A transform makes a module anew, but leaves its arrays as they are."""
    arrays = [leaf for leaf in jax.tree.leaves(node) if is_array(leaf)]
    return (type(node), *map(id, arrays)) if arrays else id(node)


class _Marker:
    """It puts the boundaries into one trace. With `only`, it leaves out all but those numbers."""

    def __init__(self, only: Collection[int] | None) -> None:
        self.boundaries: dict[int, Boundary] = {}
        self._only, self._open = only, [""]
        self._names: dict[object, str] = {}

    def _mark(self, name: str, kind: str, is_entry: bool, named: dict[str, object]) -> dict[str, object]:
        found = [place for place in places(named) if not place.in_object]
        arrays = {path: x for path, x, *_ in found if isinstance(x, Array) and is_array(x) and x.size}
        self.boundaries[number := len(self.boundaries)] = Boundary(name, kind, is_entry, [*arrays], plain_values(found))
        if self._only is not None and number not in self._only:
            return named
        _, *marked = BOUNDARY.bind(np.int32(0), *arrays.values(), number=number)
        return tree.replaced(named, dict(zip(arrays, marked, strict=True)))

    def call(
        self,
        name: str,
        kind: str,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        names = positional_names(function, len(args))
        named = {**dict(zip(names, args, strict=True)), **kwargs}
        own = {key: x for key, x in named.items() if self._name_of(x) is not None}
        named = own | self._mark(name, kind, True, {key: x for key, x in named.items() if key not in own})
        self._open.append(name)
        returned = function(*(named[key] for key in names), **{key: named[key] for key in kwargs})
        self._open.pop()
        return self._mark(name, kind, False, {RETURNED: returned})[RETURNED]

    def _name_of(self, x: object) -> str | None:
        return self._names.get(_identity(x)) if is_module(x) or tree.children(x) else None

    def _method(self, original: Callable[..., object]) -> Callable[..., object]:
        def method(module: object, *args: object, **kwargs: object) -> object:
            bound, name = original.__get__(module), self._name_of(module)
            if name is None or name == self._open[-1]:
                return bound(*args, **kwargs)
            return self.call(name, type(module).__name__, bound, args, kwargs)

        return method

    def _function(self, original: Callable[..., object]) -> Callable[..., object]:
        """A function that is handed a branch of the parameters is that branch's module."""

        @functools.wraps(original)
        def function(*args: object, **kwargs: object) -> object:
            names = (self._name_of(x) for x in (*args, *kwargs.values()) if not is_module(x))
            if (name := next(filter(None, names), self._open[-1])) == self._open[-1]:
                return original(*args, **kwargs)
            return self.call(name, original.__name__, original, args, kwargs)

        return function

    @contextlib.contextmanager
    def marking(self, apply: Callable[..., object], held: object) -> Iterator[None]:
        branches = list(branches_of(held))
        self._names = {_identity(node): name for name, node in reversed(branches)}
        classes = {
            type(node): inspect.getattr_static(type(node), "__call__")
            for _, node in branches
            if is_module(node) and callable(node)
        }
        inner = inspect.unwrap(getattr(apply, "func", apply))
        beside = getattr(inner, "__globals__", {}) if not is_module(held) else {}
        functions = {
            key: self._function(x)
            for key, x in beside.items()
            if callable(x) and inspect.isfunction(inspect.unwrap(x)) and x.__module__ == inner.__module__
        }
        with contextlib.ExitStack() as stack:
            stack.callback(beside.update, {key: beside[key] for key in functions})
            beside.update(functions)
            for kind, original in classes.items():
                stack.enter_context(mock.patch.object(kind, "__call__", self._method(original)))
            yield


def _traced(
    structure: Structure,
    weights: Mapping[str, Any],
    batch: Any,
    arrays: Mapping[str, Any],
    only: Collection[int] | None,
) -> Trace:
    marker = _Marker(only)

    def run(weights: dict[str, Array], arrays: dict[str, Array]) -> None:
        held, (args, kwargs) = structure.with_arrays(weights), tree.replaced(batch, arrays)
        with marker.marking(structure.apply, held):
            marker.call("", structure.kind, functools.partial(structure.apply, held), args, kwargs)

    forget_references()  # JAX would keep what it has traced, with or without the boundaries.
    with jax.disable_jit(), current(structure.apply):
        return Trace(jax.make_jaxpr(run)(dict(weights), dict(arrays)), marker.boundaries)


def trace_model(structure: Structure, weights: Mapping[str, Any], batch: Any, arrays: Mapping[str, Any]) -> Trace:
    """Trace the model on arrays like these. `arrays` are the batch's, by path.

    A module that is called inside a `checkpoint`, a `cond` or a custom derivative gets no boundary.
    """
    trace = _traced(structure, weights, batch, arrays, None)
    reached = {eqn.params["number"] for eqn in trace.jaxpr.eqns if eqn.primitive is BOUNDARY}
    return trace if reached == trace.boundaries.keys() else _traced(structure, weights, batch, arrays, reached)
