"""A JAX or Pallas kernel as the one under test."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from ..budget.bridge import to_jax, to_torch
from ..budget.traced.graph import read_graph, trace
from ..budget.traced.rules import Rule, is_float
from ..declare import tree
from .widening import note_unseen_narrow_maths

_ARITHMETIC = (Rule.ARITHMETIC, Rule.FUNCTION, Rule.MATMUL, Rule.SUM, Rule.RUNNING_SUM)


def as_jax(x: Tensor) -> jax.Array:
    """Return the tensor as an array, in the dtype that JAX would give it."""
    narrower = {} if jax.config.read("jax_enable_x64") else {torch.int64: torch.int32, torch.float64: torch.float32}
    return to_jax(x.to(narrower.get(x.dtype, x.dtype)), widen=False)


def _precision(tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """JAX takes tf32 by default. As in torch, a case in fp32 allows that or forbids it."""
    first = next((x.dtype for x in tensors if x.is_floating_point()), None)
    if first is not torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32":
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")


def _arrays_in(returned: object) -> dict[str, jax.Array]:
    return {path: leaf for path, leaf in tree.leaves(returned).items() if isinstance(leaf, jax.Array)}


def _has_narrow_maths(function: Callable[..., object], *arrays: object) -> bool:
    """Whether it does arithmetic in 16 bits. A Pallas call is a kernel of its own, and earns nothing."""
    graph = read_graph(trace(function, *arrays)[0])
    steps = (eqn for each in graph.with_nested() for eqn in each.equations if eqn.rule in _ARITHMETIC)
    return any(is_float(x.aval) and x.aval.dtype.itemsize == 2 for eqn in steps for x in eqn.outputs)


class _InJax(torch.autograd.Function):
    """The backward traces the kernel anew, so that one without a derivative still has a forward."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., list[jax.Array]], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.function, ctx.arrays = function, [as_jax(x) for x in tensors]
        ctx.save_for_backward(*tensors)
        with _precision(tensors):
            outputs = function(*map(as_jax, tensors))  # These are further copies, since it may donate them.
        results = tuple(to_torch(y, tensors[0].device) for y in outputs)
        note_unseen_narrow_maths(results, lambda: _has_narrow_maths(function, *ctx.arrays))
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        floats = [i for i, x in enumerate(cotangents) if x.is_floating_point()]

        def differentiable(changed: dict[int, jax.Array]) -> list[jax.Array]:
            outputs = ctx.function(*(changed.get(i, x) for i, x in enumerate(ctx.arrays)))
            return [outputs[i] for i in floats]

        def pull_back(changed: dict[int, jax.Array], given: list[jax.Array]) -> dict[int, jax.Array]:
            return jax.vjp(differentiable, changed)[1](given)[0]

        arrays = {i: ctx.arrays[i] for i in wanted}, [as_jax(cotangents[i]) for i in floats]
        with _precision(ctx.saved_tensors):
            gradients = {i: to_torch(x, cotangents[0].device) for i, x in pull_back(*arrays).items()}
        note_unseen_narrow_maths(gradients.values(), lambda: _has_narrow_maths(pull_back, *arrays))
        return None, *map(gradients.get, range(len(ctx.arrays)))


def from_jax(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a JAX or Pallas kernel, so that it can be the kernel of an op.

    Args:
        kernel: A function of JAX arrays. It gets dense copies of the tensors in their own dtypes, and any other
            argument as it is.

    Returns:
        A function that takes and returns torch tensors. Their backward is the kernel's `jax.vjp`.

    Example:
        >>> softmax = compare.from_jax(jax.nn.softmax)
        >>> softmax(torch.zeros(2))
        tensor([0.5000, 0.5000])
    """

    @torch.compiler.disable  # It would trace JAX's own code.
    @functools.wraps(kernel, updated=())
    def on_tensors(*args: Any, **kwargs: Any) -> Any:
        tensors = tree.tensors_in((args, kwargs))
        returned: list[list[object]] = []  # What the forward gave comes first.

        def on_arrays(*arrays: jax.Array) -> list[jax.Array]:
            positional, named = tree.replaced((args, kwargs), dict(zip(tensors, arrays, strict=True)))
            returned.append([kernel(*positional, **named)])
            return list(_arrays_in(returned[-1]).values())

        outputs = _InJax.apply(on_arrays, *tensors.values())
        (result,) = tree.replaced(returned[0], dict(zip(_arrays_in(returned[0]), outputs, strict=True)))
        return result

    return on_tensors
