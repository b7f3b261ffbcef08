"""What a recording must know of a call that ATen does not show."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from .nodes import Untranslatable, is_inexact
from .recorder import Recorder

_CASTS = (Tensor.to, Tensor.type, Tensor.type_as, Tensor.half, Tensor.bfloat16)
_LEAVE_TORCH = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Spell attention out. torch's own form scales both operands first, which would count as two more roundings."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    if attn_mask is None:
        return F.dropout(scores.softmax(-1), dropout_p) @ value
    if attn_mask.dtype is torch.bool:
        scores, is_seen = scores.where(attn_mask, -math.inf), attn_mask
    else:
        scores, is_seen = (scores + attn_mask).to(scores.dtype), attn_mask != -math.inf
    sees_any = is_seen.any(-1, keepdim=True)  # A query that sees no key gets zeros.
    return F.dropout(scores.where(sees_any, 0).softmax(-1).where(sees_any, 0), dropout_p) @ value


class PythonCalls(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if func is F.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        if func is Tensor.tolist or func in _LEAVE_TORCH:
            with _disable_current_modes():
                exact = recorder.take(args[0])
                if func is Tensor.tolist:
                    return exact.tolist()
                if is_inexact(args[0].dtype) and recorder.took[-1].from_floats:
                    raise Untranslatable(
                        f"it takes floats out of torch with {func.__name__}, where they cannot be followed "
                        "(keep them in torch, or write it with jax.numpy)"
                    )
        recorder.is_casting = func in _CASTS
        try:
            return func(*args, **kwargs)
        finally:
            recorder.is_casting = False
