"""transformers' Kimi-Linear: each delta attention calls our two KDA functions, and keeps the rest of its own code."""

import functools
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..kda import chunk_kda, fused_recurrent_kda
from ..kda.validate import LARGEST_K
from .findings import Finding

_MODULE = "transformers.models.kimi_linear.modeling_kimi_linear"


def _chunk(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    # The convolution leaves the channels strided, and the CUDA kernels need dense rows.
    return chunk_kda(q.contiguous(), k.contiguous(), v.contiguous(), **options)


_OURS = {"chunk_kimi_delta_attention": _chunk, "recurrent_kimi_delta_attention": fused_recurrent_kda}


def _calling_ours(function: Any) -> Any:
    """A copy of a function that finds ours under those two names, or of a decorator around such a function.

    Anything else comes back as it is.
    """
    if not isinstance(function, types.FunctionType):
        return function
    names, inner = function.__globals__, [cell.cell_contents for cell in function.__closure__ or ()]
    changed = [_calling_ours(x) for x in inner]
    if _OURS.keys() <= set(function.__code__.co_names):
        names = {name: x for name, x in names.items() if name != "__name__"} | _OURS  # torch.compile goes by that name.
    elif all(map(operator.is_, inner, changed)):
        return function
    cells = tuple(map(types.CellType, changed))
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.cache
def _patched_class() -> Any:
    """Other models in the process keep the original class, and with it transformers' own functions."""
    from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention as original

    return type(
        "KerntwinDeltaAttention", (original,), {"forward": _calling_ours(original.forward), "__module__": __name__}
    )


def __getattr__(name: str) -> type:
    """How pickle finds the class again."""
    if name != "KerntwinDeltaAttention":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _patched_class()


def _obstacle(module: Any, original: Any) -> str | None:
    own = vars(module)
    if type(module).forward not in (original.forward, _patched_class().forward):
        return f"{type(module).__name__} has a forward of its own"
    if "forward" in own and getattr(own.get("_old_forward"), "__func__", None) is not type(module).forward:
        return "its forward has been replaced"
    if _patched_class().forward is original.forward:
        return "this version of transformers calls its KDA functions by other names"
    if module.head_dim > LARGEST_K[True]:
        return f"its heads have {module.head_dim} channels, and chunk_kda takes up to {LARGEST_K[True]}"
    return None


def _apply(module: Any) -> None:
    module.__class__ = _patched_class()
    if "_old_forward" in vars(module):  # accelerate's hooks, as with device_map, hold the bound method.
        module._old_forward = types.MethodType(type(module).forward, module)


def find(model: nn.Module) -> Iterator[Finding]:
    original = getattr(sys.modules.get(_MODULE), "KimiLinearDeltaAttention", None)
    for name, module in model.named_modules() if original else ():
        if isinstance(module, original):  # type: ignore[arg-type]
            if why := _obstacle(module, original):
                yield Finding(name, why)
            else:
                yield Finding(name, "chunk_kda and fused_recurrent_kda", functools.partial(_apply, module))
