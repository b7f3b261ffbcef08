"""A JAX or Pallas kernel as the one under test."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from ..budget.bridge import to_jax, to_torch


def _as_jax(x: Tensor) -> jax.Array:
    """In the dtype that JAX would give it."""
    narrower = {} if jax.config.read("jax_enable_x64") else {torch.int64: torch.int32, torch.float64: torch.float32}
    return to_jax(x.to(narrower.get(x.dtype, x.dtype)), widen=False)


def _precision(tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """JAX takes tf32 by default. As in torch, a case in fp32 allows that or forbids it."""
    first = next((x.dtype for x in tensors if x.is_floating_point()), None)
    if first is not torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32":
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")


class _InJax(torch.autograd.Function):
    """The backward traces the kernel anew, so that one without a derivative still has a forward."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., list[jax.Array]], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.function, ctx.arrays = function, [_as_jax(x) for x in tensors]
        ctx.save_for_backward(*tensors)
        with _precision(tensors):
            return tuple(
                to_torch(y, tensors[0].device) for y in function(*map(_as_jax, tensors))
            )  # It may donate them.

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        floats = [i for i, x in enumerate(cotangents) if x.is_floating_point()]

        def differentiable(changed: dict[int, jax.Array]) -> list[jax.Array]:
            outputs = ctx.function(*(changed.get(i, x) for i, x in enumerate(ctx.arrays)))
            return [outputs[i] for i in floats]

        with _precision(ctx.saved_tensors):
            _, pull_back = jax.vjp(differentiable, {i: ctx.arrays[i] for i in wanted})
            (found,) = pull_back([_as_jax(cotangents[i]) for i in floats])
        device = cotangents[0].device
        return None, *(to_torch(found[i], device) if i in found else None for i in range(len(ctx.arrays)))


def from_jax(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel`, now taking and returning torch tensors, with its JAX derivative as their backward.

    It gets dense copies of the tensors in their own dtypes, and any other argument as it is.
    """

    @functools.wraps(kernel, updated=())
    def on_tensors(*args: Any, **kwargs: Any) -> Any:
        leaves, arguments = jax.tree.flatten((args, kwargs))
        places, results = [i for i, x in enumerate(leaves) if isinstance(x, Tensor)], []

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            given = dict(zip(places, arrays, strict=True))
            args, kwargs = jax.tree.unflatten(arguments, [given.get(i, x) for i, x in enumerate(leaves)])
            outputs, tree = jax.tree.flatten(kernel(*args, **kwargs))
            results.append(tree)
            return outputs

        outputs = _InJax.apply(flat, *(leaves[i] for i in places))
        return jax.tree.unflatten(results[0], outputs)

    return on_tensors
