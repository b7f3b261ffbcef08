"""A JAX model's weights and modules by name, whichever library it is written with."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...declare import tree


def _is_instance(x: object, library: str) -> bool:
    """Neither library is a dependency. If it has not been imported, no object is of it."""
    return library in sys.modules and isinstance(x, sys.modules[library].Module)


def is_module(x: object) -> bool:
    return _is_instance(x, "flax.nnx") or _is_instance(x, "equinox")


def is_array(x: object) -> bool:
    """Return whether x holds numbers or booleans. A random key does not."""
    return isinstance(x, Array | np.ndarray) and (jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool)


def is_jax_model(model: object) -> bool:
    is_a_pair = isinstance(model, tuple) and len(model) == 2 and callable(model[0])
    return is_a_pair or is_module(model) or (isinstance(model, functools.partial) and len(model.args) == 1)


def _name(keys: tuple[Any, ...]) -> str:
    """flax keeps all parameters under "params", and each NNX variable's array under "value"."""
    name = jax.tree_util.keystr(keys, simple=True, separator=".")
    return name.removeprefix("params.").removesuffix(".value")


class Structure:
    """A model as a function of its arrays.

    Attributes:
        apply: It takes the tree, and then the batch.
        arrays: The tree's, by name.
        parameters: The names of those that are trained.
    """

    def __init__(self, model: Any) -> None:
        if isinstance(model, functools.partial):
            model = functools.partial(model.func, **model.keywords) if model.keywords else model.func, model.args[0]
        self.apply, held = model if isinstance(model, tuple) else (lambda module, *a, **k: module(*a, **k), model)
        self.kind = type(held).__name__ if is_module(held) else getattr(self.apply, "__name__", "model")
        self._rebuild: Callable[[Any], Any] = lambda same: same
        trained = held
        if _is_instance(held, "flax.nnx"):
            nnx = sys.modules["flax.nnx"]
            trained, (definition, held) = nnx.state(held, nnx.Param), nnx.split(held)
            self._rebuild = functools.partial(nnx.merge, definition)
        leaves, self._definition = jax.tree_util.tree_flatten_with_path(held)
        self._leaves = {_name(keys): leaf for keys, leaf in leaves}
        self.arrays = {name: jnp.asarray(leaf) for name, leaf in self._leaves.items() if is_array(leaf)}
        names = {_name(keys) for keys, _ in jax.tree_util.tree_flatten_with_path(trained)[0]}
        self.parameters = {
            name for name, x in self.arrays.items() if name in names and jnp.issubdtype(x.dtype, jnp.floating)
        }

    def with_arrays(self, arrays: Mapping[str, Array]) -> Any:
        """Return a new tree or module that holds these."""
        return self._rebuild(jax.tree.unflatten(self._definition, (self._leaves | dict(arrays)).values()))


def branches_of(held: Any) -> Iterator[tuple[str, object]]:
    """Yield each module, or each branch of a tree of parameters, with its name."""
    if _is_instance(held, "flax.nnx"):
        found = sys.modules["flax.nnx"].iter_graph(held)
        yield from ((".".join(map(str, keys)), node) for keys, node in found if keys and is_module(node))
    else:
        yield from (
            (name.removeprefix("params."), node) for name, node in tree.walk(held) if tree.children(node) is not None
        )
