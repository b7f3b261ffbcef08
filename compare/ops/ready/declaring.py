"""What the ready ops have in common."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...declare import Case, Draw, Inputs, Kernel, Op
from ...declare.case import DEFAULT_CHECKS
from ..naming import BF16, DTYPES, FP16, named
from .signatures import in_the_ops_spelling

_HUGE_ELEMENTS, _PIECES = 2**30, 64


def in_each_dtype(
    name: str, draw: Callable[[Draw], Inputs], *quick: torch.dtype, every_check: bool = False, **options: Any
) -> Iterator[Case]:
    """A case in each dtype. `every_check` holds for bf16 only.

    The quick suite gets those in the `quick` dtypes. A kernel that refuses the first of them meets it in another.
    """
    not_quick = tuple(dtype for dtype in DTYPES if dtype not in quick)
    for dtype in DTYPES:
        checks = DEFAULT_CHECKS if every_check and dtype is BF16 else ()
        other_dtypes = not_quick if quick and dtype is quick[0] else ()
        yield Case(named(name, dtype), draw, dtype, dtype in quick, checks, other_dtypes=other_dtypes, **options)


def past_32_bits(
    draw: Callable[[Draw], Inputs], axis: str, last: int, gpu_gib: float, name: str = "past-2^31", **options: Any
) -> Case:
    """A case with more than 2^31 elements in a tensor. It is judged on the `last` few along an axis."""
    window = {axis: slice(-last, None)}
    return Case(
        named(name, BF16), draw, BF16, False, (), other_dtypes=(FP16,), gpu_gib=gpu_gib, window=window, **options
    )


def in_fp32(function: Kernel) -> Kernel:
    """An honest fused kernel: it computes in fp32, and rounds its results to the first argument's dtype."""

    def widened(*args: Any, **options: object) -> Any:
        out = function(*(x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in args), **options)
        return tuple(y.to(args[0].dtype) for y in out) if isinstance(out, tuple) else out.to(args[0].dtype)

    def in_pieces(*args: Any, **options: Any) -> object:
        """The cases past 2^31 would not fit in fp32. Their results are independent along the first axis."""
        if args[0].numel() < _HUGE_ELEMENTS:
            return widened(*args, **options)
        cut = {i: x.chunk(_PIECES) for i, x in enumerate(args) if isinstance(x, Tensor) and len(x) == len(args[0])}
        pieces = [[cut[i][n] if i in cut else x for i, x in enumerate(args)] for n in range(len(cut[0]))]
        outs = [checkpoint(widened, *piece, use_reentrant=False, **options) for piece in pieces]
        return tuple(map(torch.cat, zip(*outs, strict=True))) if isinstance(outs[0], tuple) else torch.cat(outs)

    return in_pieces


def ready(name: str, kernel: Kernel, translate: Callable[[Kernel], Kernel] = lambda x: x, **fields: Any) -> Op:
    """Declare a ready op. `translate` lets a kernel have another well-known signature than the reference's."""

    def adapt(theirs: Kernel) -> Kernel:
        return translate(in_the_ops_spelling(theirs, fields["reference"]))

    return Op(name, translate(kernel), adapt=adapt, backward_optional="differentiable" in fields, **fields)


def ready_with(adapt: Callable[[Kernel], Kernel], name: str, kernel: Kernel, plain: Kernel, **fields: Any) -> Op:
    """Declare a ready op whose kernels have many signatures. `adapt` gives any of them the reference's."""
    optional = "differentiable" in fields
    return Op(name, adapt(kernel), plain=adapt(plain), adapt=adapt, backward_optional=optional, **fields)


def narrowed(loss: object, dtype: torch.dtype) -> object:
    """torch gives a loss in the logits' dtype, and many kernels in fp32."""
    return loss.to(dtype) if isinstance(loss, Tensor) and loss.dtype is torch.float32 else loss
