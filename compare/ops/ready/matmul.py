"""`matmul`: [M, K] times [K, N]."""

from collections.abc import Callable

import torch

from jax_ref import ready as reference

from ...declare import Case, Draw, Inputs
from ..naming import BF16, DTYPES, FP16, FP32, named
from . import spaces
from .declaring import in_each_dtype, in_fp32, past_32_bits, ready


def _inputs(M: int, K: int, N: int, mean: float = 0, as_linear: bool = False) -> Callable[[Draw], Inputs]:
    def draw_inputs(draw: Draw) -> Inputs:
        a, b = draw.normal(M, K, mean=mean), draw.normal(N, K, mean=mean).T
        return {"a": a, "b": b if as_linear else b.contiguous()}

    return draw_inputs


MATMUL = ready(
    "matmul",
    torch.matmul,
    summary="matmul(a, b)",
    reference=reference.matmul,
    plain=in_fp32(torch.matmul),
    axes={"a": ("row", "depth"), "b": ("depth", "column"), "y": ("row", "column")},
    differentiable=("a", "b"),
    cases=(
        *in_each_dtype("odd-sizes", _inputs(131, 77, 259), BF16, FP32, every_check=True),
        *in_each_dtype("transposed-weight", _inputs(64, 128, 256, as_linear=True), FP16),
        *in_each_dtype("long-sum", _inputs(32, 8192, 32), BF16),
        *in_each_dtype("long-sum-of-one-sign", _inputs(32, 8192, 32, mean=2), FP32),
        *in_each_dtype("from-4096", _inputs(3, 4096, 48), *DTYPES),
        *in_each_dtype("to-4096", _inputs(3, 48, 4096), *DTYPES),
        *in_each_dtype("one-row", _inputs(1, 1000, 300)),
        *in_each_dtype("square-2048", _inputs(2048, 2048, 2048), gpu_gib=2),
        Case(named("odd-sizes", FP32, tf32=True), _inputs(131, 77, 259), FP32, quick=False, checks=(), tf32=True),
        past_32_bits(_inputs(2**19 + 128, 4096, 4096), "row", 32, gpu_gib=28, frozen=("b",)),
        spaces.MATMUL,
    ),
)
