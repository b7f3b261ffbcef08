"""An op's reference as a function of its arrays alone, and when its compiled code may be used again."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import jax
import torch

from ..op import Inputs, Op
from ..op.calling import by_name, call

Arrays = dict[str, Any]
# JAX keeps what it traced by the function's identity, in `jit`, `scan` and `checkpoint` alike. It adds this to the key.
_trace_key = jax.make_user_context(0)
_epochs = itertools.count(1)
_epoch = 0


def forget_references() -> None:
    """Trace users' references anew from now on: a global or a closure that one reads may have changed."""
    global _epoch
    _epoch = next(_epochs)


def _is_ours(function: Callable[..., Any]) -> bool:
    return str(getattr(function, "__module__", "")).startswith(("jax_ref.", __name__.partition(".")[0] + "."))


def current(*functions: Callable[..., Any] | None) -> AbstractContextManager[Any]:
    """The context in which to trace and call these references. Ours read nothing but their arguments."""
    return _trace_key(0 if all(_is_ours(function) for function in functions if function) else _epoch)


@dataclasses.dataclass(frozen=True)
class Reference:
    """All that a reference's computation depends on beside its arrays. Equal ones share their compiled code."""

    key: Hashable
    op: Op = dataclasses.field(compare=False)
    constants: Inputs = dataclasses.field(compare=False)

    @classmethod
    def of(cls, op: Op, constants: Inputs) -> "Reference":
        """A constant that is not plain data may change between two calls, so its reference equals no other."""
        plain = all(isinstance(x, bool | int | float | str | torch.dtype) for x in jax.tree.leaves(constants))
        key = (id(op.reference), id(op.rounding_model), tuple(op.outputs), repr(constants)) if plain else object()
        return cls(key, op, constants)

    @property
    def kernel_form(self) -> Callable[..., Any]:
        """The function that has a kernel's rounding points."""
        return self.op.rounding_model or self.op.reference

    def outputs(self, function: Callable[..., Any], arrays: Arrays, **more: Any) -> Arrays:
        return by_name(self.op, call(function, self.op.reference, self.constants | arrays | more))


def with_gradients(forward: Callable[[Arrays], Arrays], arrays: Arrays, cotangents: Arrays, wanted: Any) -> Arrays:
    """The outputs, and the gradient of each wanted input x under the name "dx"."""
    if not wanted:
        return forward(arrays)
    outputs, pull_back = jax.vjp(lambda x: forward(arrays | x), {name: arrays[name] for name in wanted})
    return outputs | {f"d{name}": x for name, x in pull_back(cotangents)[0].items()}
