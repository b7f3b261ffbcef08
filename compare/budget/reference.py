"""An op's reference as a function of its arrays alone, and when its compiled code may be used again."""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import torch

from ..declare import Inputs, Op
from ..declare.calling import by_name, call

Arrays = dict[str, Any]
# JAX keeps what it traced by the function's identity, in `jit`, `scan` and `checkpoint` alike. It adds this to the key.
_trace_key = jax.make_user_context(0)
_epochs = itertools.count(1)
_epoch = 0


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
    """What identifies these in any process. None for a user's, of which we cannot tell what they read."""
    return " ".join(f"{x.__module__}:{x.__name__}" for x in functions) if all(map(is_ours, functions)) else None


def epoch(*functions: Callable[..., Any] | None) -> int:
    """What changes when these references must be traced anew. Ours read nothing but their arguments."""
    return 0 if all(map(is_ours, functions)) else _epoch


def current(*functions: Callable[..., Any] | None) -> AbstractContextManager[Any]:
    """The context in which to trace and call these references."""
    return _trace_key(epoch(*functions))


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
        key = (id(op.reference), id(op.kernel_form), tuple(op.outputs), repr(constants)) if plain else object()
        return cls(key, op, constants)

    def named(self, function: Callable[..., Any]) -> str | None:
        """What identifies this reference and one of its functions in any process, if anything does."""
        functions = name_of(self.op.reference, function)
        return repr((functions, self.key[2:])) if functions and isinstance(self.key, tuple) else None

    @property
    def kernel_form(self) -> Callable[..., Any]:
        """The function that has a kernel's rounding points."""
        return self.op.kernel_form or self.op.reference

    def results(
        self,
        function: Callable[..., Any],
        wanted: tuple[str, ...],
        arrays: Arrays,
        cotangents: Arrays,
        marks: Any = None,
    ) -> Arrays:
        """The outputs of the reference or of its kernel form, and the gradient of each wanted input x as "dx"."""

        def forward(changed: Arrays) -> tuple[Arrays, Arrays]:
            inputs = self.constants | arrays | changed | ({} if marks is None else {"marks": marks})
            outputs = by_name(self.op, call(function, self.op.reference, inputs))
            outputs = {name: jnp.asarray(x) for name, x in outputs.items()}
            return {name: outputs[name].astype(x.dtype) for name, x in cotangents.items()}, outputs

        if not wanted:
            return forward({})[1]
        _, pull_back, outputs = jax.vjp(forward, {name: arrays[name] for name in wanted}, has_aux=True)
        return outputs | {f"d{name}": x for name, x in pull_back(cotangents)[0].items()}
