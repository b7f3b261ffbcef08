"""An op's reference as a function of its arrays alone, and when its compiled code may be used again."""

import dataclasses
import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ..declare import Inputs, Op, tree
from ..declare.calling import as_nested_dicts, by_output, invoke
from ..declare.slots import Call, gradient_label
from . import fp4

Arrays = dict[str, Any]  # JAX arrays or their tracers, by path or by label
# JAX keeps what it traced by the function's identity, in `jit`, `scan` and `checkpoint` alike. It adds this to the key.
_trace_key = jax.make_user_context(0)
_epochs = itertools.count(1)
_epoch = 0
_pure = weakref.WeakSet[Callable[..., Any]]()
_PLAIN_DATA = (bool, int, float, str, torch.dtype, type(None))


def forget_references() -> None:
    """Trace users' references anew from now on: a global or a closure that one reads may have changed."""
    global _epoch
    _epoch = next(_epochs)


def is_ours(function: Callable[..., Any] | None) -> bool:
    """Whether it is absent, or a function of ours. A wrapper of the user's may bear the name of one."""
    module, name = (str(getattr(function, part, "")) for part in ("__module__", "__name__"))
    inside = module.startswith(("jax_ref.", __name__.partition(".")[0] + "."))
    return function is None or (inside and getattr(sys.modules.get(module), name, None) is function)


def name_of(*functions: Callable[..., Any]) -> str | None:
    """A text that identifies these functions in any process. A user's have none: we cannot tell what they read."""
    return " ".join(f"{x.__module__}:{x.__name__}" for x in functions) if all(map(is_ours, functions)) else None


def mark_as_pure(function: Callable[..., Any]) -> Callable[..., Any]:
    """Promise that a function reads nothing but its arguments, so that its compiled code stays good."""
    _pure.add(function)
    return function


def epoch(*functions: Callable[..., Any] | None) -> int:
    """A number that changes when these references must be traced anew. Ours read nothing but their arguments."""
    return 0 if all(is_ours(x) or x in _pure for x in functions) else _epoch


def current(*functions: Callable[..., Any] | None) -> AbstractContextManager[Any]:
    """The context in which to trace and call these references."""
    return _trace_key(epoch(*functions))


class Constants(NamedTuple):
    """A case's arguments without its arrays."""

    arguments: Inputs  # They have None in the place of each array, and a tuple in that of a static tensor.
    array_paths: tuple[str, ...]

    @classmethod
    def of(cls, call: Call, static: tuple[str, ...]) -> "Constants":
        as_tuples = {path: tuple(call.tensors[path].tolist()) for path in call.paths_under(static)}
        array_paths = tuple(path for path in call.tensors if path not in as_tuples)
        return cls(call.with_tensors(dict.fromkeys(array_paths) | as_tuples), array_paths)

    def with_arrays(self, arrays: Mapping[str, object]) -> Inputs:
        return tree.replaced(self.arguments, arrays)

    def as_text(self) -> str | None:
        """All that a reference can read of them. None if one is not plain data, and so may change between calls."""
        nodes = [(path, node, tree.children(node) is None) for path, node in tree.walk(self.arguments)]
        if not all(isinstance(node, _PLAIN_DATA) for _, node, is_leaf in nodes if is_leaf):
            return None
        return repr([self.array_paths, *((path, node if is_leaf else type(node)) for path, node, is_leaf in nodes)])


def _as_array(leaf: object) -> jax.Array | None:
    """A record among the results may also hold a name or a dtype, which is not judged."""
    if isinstance(leaf, str | torch.dtype | np.dtype | type | None):
        return None
    return jnp.asarray(leaf)


@dataclasses.dataclass(frozen=True)
class Reference:
    """All that a reference's computation depends on beside its arrays. Equal ones share their compiled code."""

    key: Hashable
    op: Op = dataclasses.field(compare=False)
    constants: Constants = dataclasses.field(compare=False)
    fp4_inputs: tuple[str, ...] = ()  # the paths of the arrays of bytes that it gets unpacked
    fp4_results: tuple[str, ...] = ()  # and of the results that are judged as steps of fp4

    @classmethod
    def of(cls, op: Op, constants: Constants) -> "Reference":
        """With a constant that is not plain data, it equals no other."""
        if (text := constants.as_text()) is None:
            return cls(object(), op, constants)
        return cls((id(op.reference), id(op.kernel_form), tuple(op.outputs), text), op, constants)

    @classmethod
    def of_a_translation(cls, op: Op, constants: Constants) -> "Reference":
        """A translation has the constants in its steps, so two with the same steps are equal."""
        return cls((op.reference, id(op.kernel_form), tuple(op.outputs)), op, constants)

    def named(self, function: Callable[..., Any]) -> str | None:
        """A text that identifies this reference and one of its functions in any process, if there is one."""
        functions, constants = name_of(self.op.reference, function), self.constants.as_text()
        fp4_paths = self.fp4_inputs, self.fp4_results
        return functions and constants and repr((functions, self.op.outputs, constants, fp4_paths))

    @property
    def kernel_form(self) -> Callable[..., Any]:
        """The function that has a kernel's rounding points."""
        return self.op.kernel_form or self.op.reference

    def outputs(self, function: Callable[..., Any], arrays: Arrays, marks: object = None) -> dict[str, Any]:
        """What the reference, or another form of it, returns: as nested dicts, with None for what it leaves out."""
        inputs = self.constants.with_arrays(arrays | {path: fp4.values_of(arrays[path]) for path in self.fp4_inputs})
        if marks is not None:
            inputs["marks"] = marks
        returned = invoke(function, self.op.reference, inputs)
        outputs = as_nested_dicts(by_output(self.op.outputs, returned), _as_array)
        if not self.fp4_results:
            return outputs
        leaves = tree.leaves(outputs)
        return tree.replaced(outputs, {path: fp4.steps_of(leaves[path]) for path in self.fp4_results})

    def results(
        self,
        function: Callable[..., Any],
        wanted: tuple[str, ...],
        arrays: Arrays,
        cotangents: Arrays,
        marks: object = None,
    ) -> Arrays:
        """Its outputs, and the gradients of the inputs at the `wanted` paths, by label."""

        def forward(changed: Arrays) -> tuple[Arrays, Arrays]:
            leaves = tree.leaves(self.outputs(function, arrays | changed, marks))
            outputs = {path: x for path, x in leaves.items() if x is not None}
            return {path: outputs[path].astype(x.dtype) for path, x in cotangents.items()}, outputs

        if not wanted:
            return forward({})[1]
        _, pull_back, outputs = jax.vjp(forward, {path: arrays[path] for path in wanted}, has_aux=True)
        return outputs | {gradient_label(path): x for path, x in pull_back(cotangents)[0].items()}
