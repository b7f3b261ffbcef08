"""What the ready ops have in common."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from ...declare import EXTRA_CHECKS, Case, Draw, Inputs, Kernel, Op
from ...harness.failure import KernelFailure
from ...row import Kind
from ..naming import BF16, DTYPES, named


def in_each_dtype(
    name: str, draw: Callable[[Draw], Inputs], *quick: torch.dtype, every_check: bool = False, **options: Any
) -> Iterator[Case]:
    """A case in each dtype. The quick suite gets those in the `quick` dtypes. `every_check` holds for bf16 only."""
    for dtype in DTYPES:
        checks = EXTRA_CHECKS if every_check and dtype is BF16 else ()
        yield Case(named(name, dtype), draw, dtype, dtype in quick, checks, **options)


def parameters(kernel: Kernel) -> Collection[str] | None:
    """The names of a kernel's parameters. None if it takes any keyword, or if it is compiled and does not say."""
    try:
        found = inspect.signature(kernel).parameters
    except ValueError:
        return None
    return None if any(p.kind is p.VAR_KEYWORD for p in found.values()) else found


def _refusing_what_it_lacks(kernel: Kernel) -> Kernel:
    """Few kernels have all of an op's options. One that lacks a case's keyword has refused that case."""
    known = parameters(kernel)

    @functools.wraps(kernel, updated=())
    def checked(*args: Any, **options: object) -> object:
        if lacking := [name for name in options if known is not None and name not in known]:
            raise KernelFailure(Kind.REFUSED, f"the kernel has no argument `{lacking[0]}`")
        return kernel(*args, **options)

    return checked


def in_fp32(function: Kernel) -> Kernel:
    """An honest fused kernel: it computes in fp32, and rounds its results to the first argument's dtype."""

    def widened(*args: Any, **options: object) -> object:
        out = function(*(x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in args), **options)
        return tuple(y.to(args[0].dtype) for y in out) if isinstance(out, tuple) else out.to(args[0].dtype)

    return widened


def ready(name: str, kernel: Kernel, translate: Callable[[Kernel], Kernel] = lambda x: x, **fields: Any) -> Op:
    """Declare a ready op. `translate` lets a kernel have another well-known signature than the reference's."""

    def adapt(theirs: Kernel) -> Kernel:
        return translate(_refusing_what_it_lacks(theirs))

    return Op(name, translate(kernel), adapt=adapt, backward_optional=True, **fields)
