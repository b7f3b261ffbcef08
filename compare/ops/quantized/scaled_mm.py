"""`scaled_mm`: a product of fp8 matrices with scales by tensor, by row or by block, as torch's `_scaled_mm`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from jax_ref import quantized as reference
from jax_ref.quantized import E4M3_MAX, SCALE_BLOCK

from ...declare import Draw, Inputs, Kernel, Space
from ...harness.failure import KernelFailure
from ...row import Kind
from ..naming import BF16, DTYPES, E4M3, FP16, FP32
from ..ready.declaring import in_each_dtype, past_32_bits, ready
from ..ready.signatures import names_of, standing_for
from ..regimes import with_spare_room, with_special_rows
from .groups import picked, powers_of_two

_USUAL_SIZE, _SUBNORMAL_SIZE = 100.0, 2.0**-7  # of the values in fp8. Their scales take them to about 1.
_ROWS_AT_ONCE = 2**14


def _blocks(length: int) -> int:
    return -(-length // SCALE_BLOCK)


def _scale_shapes(M: int, K: int, N: int, scaling: str) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the shape of a's scales, and that of b's."""
    return {
        "tensor": ((1, 1), (1, 1)),
        "row": ((M, 1), (1, N)),
        "tensor-and-column": ((1, 1), (1, N)),
        "block": ((M, _blocks(K)), (_blocks(K), _blocks(N))),
    }[scaling]


def _block_by_block(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = FP32,
    use_fast_accum: bool = False,
) -> Tensor:
    (M, K), N = a.shape, b.shape[1]
    if scale_b.shape[1] not in (1, N):
        scale_b = scale_b.repeat_interleave(SCALE_BLOCK, 1)[:, :N]
    scale_a, scale_b = scale_a.expand(M, _blocks(K)), scale_b.expand(_blocks(K), N)

    def of_rows(rows: Tensor, scales: Tensor) -> Tensor:
        blocks = zip(rows.split(SCALE_BLOCK, 1), b.split(SCALE_BLOCK), scales.T, scale_b, strict=True)
        y = functools.reduce(torch.add, (x.float() @ w.float() * s[:, None] * t for x, w, s, t in blocks))
        return (y if bias is None else y + bias).to(out_dtype)

    return torch.cat([*map(of_rows, a.split(_ROWS_AT_ONCE), scale_a.split(_ROWS_AT_ONCE))])


def _with_block_size(kernel: Kernel) -> Kernel:
    """The block GEMMs of vLLM and SGLang take b and its scales as [N, K], and the size of a block."""
    if "block_size" not in names_of(kernel):
        return kernel

    @standing_for(kernel, hidden=("block_size",))
    def in_blocks(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, **options: object) -> object:
        if (scale_a.shape, scale_b.shape) != _scale_shapes(len(a), len(b), b.shape[1], "block"):
            raise KernelFailure(Kind.REFUSED, "the kernel takes only scales by block")
        return kernel(a, b.T, scale_a, scale_b.T, block_size=[SCALE_BLOCK, SCALE_BLOCK], **options)

    return in_blocks


def _operand(draw: Draw, rows: int, depth: int, scale_shape: tuple[int, int], regime: str) -> tuple[Tensor, Tensor]:
    size = _SUBNORMAL_SIZE if regime == "subnormal" else _USUAL_SIZE
    x = draw.normal(rows, depth, mean=2 * size if regime == "one-sign" else 0, std=size, dtype=BF16)
    if regime == "largest":
        x = picked(draw, [E4M3_MAX, 416], rows, depth)
    elif regime == "zero-rows":
        x = with_special_rows(x, regime, 0)
    x, reach = x.clamp_(-E4M3_MAX, E4M3_MAX).to(E4M3), 4 if regime == "uneven-scales" else 1
    scales = draw.uniform(*scale_shape, low=0.25, high=0.5, dtype=FP32) / size
    scales *= powers_of_two(draw, *scale_shape, low=-reach, high=reach)
    return with_spare_room(x, 0, 1) if regime == "spare-room" else x, scales


def _generated(draw: Draw, M: int, K: int, N: int, scaling: str, bias: bool = False, regime: str = "usual") -> Inputs:
    """b lies by columns, as torch demands and as a linear layer's weight does."""
    of_a, of_b = _scale_shapes(M, K, N, scaling)
    (a, scale_a), (b, scale_b) = _operand(draw, M, K, of_a, regime), _operand(draw, N, K, (of_b[1], of_b[0]), regime)
    inputs: Inputs = {"a": a, "b": b.T, "scale_a": scale_a, "scale_b": scale_b.T, "out_dtype": draw.dtype}
    return inputs | ({"bias": draw.normal(N)} if bias else {})


def _inputs(M: int, K: int, N: int, scaling: str, regime: str = "usual", **options: object) -> Callable[[Draw], Inputs]:
    return lambda draw: _generated(draw, M, K, N, scaling, regime=regime) | options


SCALED_MM = ready(
    "scaled_mm",
    torch._scaled_mm,
    _with_block_size,
    summary="scaled_mm(a, b, scale_a, scale_b, bias, out_dtype, use_fast_accum), as torch's _scaled_mm",
    reference=reference.scaled_mm,
    plain=_block_by_block,
    axes={
        **dict.fromkeys(("a", "scale_a"), ("row", "depth")),
        **dict.fromkeys(("b", "scale_b"), ("depth", "column")),
        "bias": ("column",),
        "y": ("row", "column"),
    },
    cases=(  # All are optional, since no kernel takes every scaling and every size.
        *in_each_dtype("by-row", _inputs(131, 272, 144, "row"), BF16, FP32, every_check=True, optional=True),
        *in_each_dtype("by-block", _inputs(131, 272, 144, "block"), BF16, FP32, every_check=True, optional=True),
        *in_each_dtype("from-7168", _inputs(3, 7168, 144, "block"), *DTYPES, optional=True),
        *in_each_dtype("to-4096", _inputs(3, 256, 4096, "block"), BF16, optional=True),
        # Kernels order their tiles in groups of up to 32 along the rows. These have a last group that is short.
        *in_each_dtype("tall-by-row", _inputs(2200, 32, 144, "row"), FP16, optional=True),
        *in_each_dtype("tall-by-block", _inputs(2200, 128, 144, "block"), FP16, optional=True),
        *in_each_dtype("long-sum", _inputs(16, 16384, 32, "tensor"), BF16, FP32, optional=True),
        *in_each_dtype("long-sum-of-one-sign", _inputs(16, 8192, 32, "row", "one-sign"), FP16, optional=True),
        *in_each_dtype(
            "fast-accum", _inputs(16, 2048, 32, "row", use_fast_accum=True), BF16, optional=True, precision="fast_accum"
        ),
        *in_each_dtype("square-2048", _inputs(2048, 2048, 2048, "block"), optional=True, gpu_gib=6),
        past_32_bits(_inputs(2**19 + 128, 4096, 4096, "row"), "row", 32, gpu_gib=28, optional=True),
        past_32_bits(_inputs(2**19 + 128, 4096, 4096, "block"), "row", 32, 28, "past-2^31-by-block", optional=True),
        Space(
            _generated,
            sizes={
                "M": (20, 1, 70, 2, 15, 16, 17, 64, 127, 128, 129, 257),
                "K": (384, 300, 144, 1, 16, 127, 129, 256, 1040),
                "N": (144, 48, 259, 1, 16, 127, 129, 256),
            },
            options={"scaling": ("row", "block", "tensor", "tensor-and-column"), "bias": (False, True)},
            regimes={
                "regime": ("usual", "one-sign", "zero-rows", "largest", "subnormal", "uneven-scales", "spare-room")
            },
            fields=lambda choice: {"optional": True},
        ),
    ),
)
