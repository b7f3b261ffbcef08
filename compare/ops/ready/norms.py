"""`rms_norm` and `layer_norm`, over the last axis."""

from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from jax_ref import ready as reference

from ...declare import Case, Draw, Inputs, Kernel
from ..naming import BF16, DTYPES, FP16, FP32
from . import spaces
from .declaring import in_each_dtype, in_fp32, past_32_bits, ready
from .signatures import names_of, standing_for


def _cases(bias: bool) -> Iterator[Case]:
    def inputs(rows: int, width: int, mean: float = 0, std: float = 1, eps: float = 1e-6) -> Callable[[Draw], Inputs]:
        def draw_inputs(draw: Draw) -> Inputs:
            x = draw.normal(rows, width, mean=mean, std=std) * draw.uniform(rows, 1, low=0.5, high=2)
            if std < 1:  # A row of padding. Beside larger rows, its gradient would drown theirs.
                x[2] = 0
            affine = {"weight": draw.normal(width, mean=1)} | ({"bias": draw.normal(width)} if bias else {})
            return {"x": x, **affine, "eps": eps}

        return draw_inputs

    yield from in_each_dtype("odd-width", inputs(37, 300), BF16, FP32, every_check=True)
    yield from in_each_dtype("small", inputs(37, 300, std=0.03, eps=1e-3), FP32)  # eps counts as much as x does
    yield from in_each_dtype("offset", inputs(37, 300, mean=30), BF16, FP32)
    yield from in_each_dtype("large", inputs(37, 300, std=300), FP16)  # Its squares overflow fp16.
    yield from in_each_dtype("power-of-two", inputs(5, 64), FP32)
    yield from in_each_dtype("width-4096", inputs(3, 4096), *DTYPES)
    yield from in_each_dtype("width-12288", inputs(3, 12288), *DTYPES)
    yield from in_each_dtype("wide", inputs(17, 16384, mean=1))
    yield from in_each_dtype("many-rows", inputs(40000, 96, mean=1), gpu_gib=2)
    sums_over_rows = ("weight", "bias") if bias else ("weight",)
    yield past_32_bits(inputs(2**19 + 128, 4096), "token", 32, gpu_gib=48, frozen=sums_over_rows)


def _with_normalized_shape(kernel: Kernel) -> Kernel:
    """torch's functions take the shape as their second argument."""
    if "normalized_shape" not in names_of(kernel):
        return kernel

    @standing_for(kernel, hidden=("normalized_shape",))
    def with_shape(x: Tensor, *others: object) -> object:
        return kernel(x, x.shape[-1:], *others)

    return with_shape


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return _rms_norm(x - x.mean(-1, keepdim=True), weight, eps) + bias


_COMMON: dict[str, Any] = {
    "translate": _with_normalized_shape,
    "axes": dict.fromkeys(("x", "y"), ("token", "channel")),
    "mutates": ("dy",),  # Liger writes dx over it.
}
RMS_NORM = ready(
    "rms_norm",
    F.rms_norm,
    summary="rms_norm(x, weight, eps)",
    reference=reference.rms_norm,
    plain=in_fp32(_rms_norm),
    differentiable=("x", "weight"),
    cases=(*_cases(bias=False), spaces.RMS_NORM),
    **_COMMON,
)
LAYER_NORM = ready(
    "layer_norm",
    F.layer_norm,
    summary="layer_norm(x, weight, bias, eps)",
    reference=reference.layer_norm,
    plain=in_fp32(_layer_norm),
    differentiable=("x", "weight", "bias"),
    cases=(*_cases(bias=True), spaces.LAYER_NORM),
    **_COMMON,
)
