"""`gptq_matmul` and `awq_matmul`: activations times int4 weights, with a scale and a zero point for each group."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jax_ref import quantized as reference
from jax_ref.quantized import AWQ_ORDER

from ...declare import Draw, Inputs, Kernel, Op, Space
from ...declare.case import Choice
from ..naming import BF16, DTYPES, FP16, FP32
from ..ready.declaring import in_each_dtype, past_32_bits, ready
from ..ready.signatures import names_of, standing_for
from ..regimes import largest, with_spare_room, with_special_rows
from .groups import powers_of_two

_ONE_GROUP = -1  # the group size of scales by column
_ROWS_AT_ONCE = 2**14
Unpack = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor | int]]  # to the codes [K, N], and the zero points


def _nibbles(words: Tensor, order: tuple[int, ...] = tuple(range(8))) -> Tensor:
    return torch.stack([words >> 4 * place & 15 for place in order], -1).flatten(-2)


def _from_gptq(qweight: Tensor, qzeros: Tensor | None) -> tuple[Tensor, Tensor | int]:
    return _nibbles(qweight.T).T, 8 if qzeros is None else _nibbles(qzeros)[:, None]


def _from_awq(qweight: Tensor, qzeros: Tensor | None) -> tuple[Tensor, Tensor | int]:
    assert qzeros is not None
    return _nibbles(qweight, AWQ_ORDER), _nibbles(qzeros, AWQ_ORDER)[:, None]


def _by_dequantizing(unpack: Unpack, in_fp32: bool) -> Kernel:
    def matmul(a: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor | None) -> Tensor:
        codes, zeros = unpack(qweight, qzeros)
        weight = ((codes.unflatten(0, (len(scales), -1)) - zeros) * scales.float()[:, None]).flatten(0, 1)
        if in_fp32:
            return torch.cat([(rows.float() @ weight).to(a.dtype) for rows in a.split(_ROWS_AT_ONCE)])
        return a @ weight.to(a.dtype)

    return matmul


def _with_group_size(kernel: Kernel) -> Kernel:
    if "group_size" not in names_of(kernel):
        return kernel

    @standing_for(kernel, hidden=("group_size",))
    def told(a: Tensor, qweight: Tensor, scales: Tensor, qzeros: Tensor | None) -> object:
        return kernel(a, qweight, scales, qzeros, group_size=a.shape[-1] // len(scales))

    return told


def _words(draw: Draw, rows: int, columns: int, regime: str) -> Tensor:
    words = draw.integers(rows, columns, low=-(2**31), high=2**31).int()
    if regime == "extreme-codes":  # Each nibble is 0 or 15.
        return ((words & 0x11111111).long() * 15).int()
    return words


def _generated(
    along_k: bool, draw: Draw, M: int, K: int, N: int, group_size: int, zero_points: bool = True, regime: str = "usual"
) -> Inputs:
    """`along_k` says whether a word of weights holds eight rows, or else eight columns."""
    groups = 1 if group_size == _ONE_GROUP else K // group_size
    a = with_special_rows(draw.normal(M, K, mean=2 if regime == "offset" else 0), regime, 0)
    scales = draw.uniform(groups, N, low=0.01, high=0.02) * powers_of_two(draw, groups, N, low=-2, high=1)
    if regime == "largest":  # In fp16, a sum overflows unless it is scaled first, or kept in fp32.
        a, scales = a * largest(draw.dtype, 100, 11), scales / 4
    elif regime == "signed-scales":  # as a symmetric quantiser has them that takes the largest value to -8
        scales[:, ::2] *= -1
        scales[0, ::5] = 0
    elif regime == "spare-room":
        a = with_spare_room(a, 0, 1)
    qweight = _words(draw, K // 8, N, regime) if along_k else _words(draw, K, N // 8, regime)
    qzeros = _words(draw, groups, N // 8, regime) if zero_points else None
    return {"a": a, "qweight": qweight, "scales": scales.to(draw.dtype), "qzeros": qzeros}


def _is_in_whole_groups(choice: Choice) -> bool:
    return bool(choice["N"] % 8 == 0 and choice["K"] % max(8, choice["group_size"]) == 0)


def _declared(name: str, unpack: Unpack, options: dict[str, tuple[object, ...]], **fields: Any) -> Op:
    generated = functools.partial(_generated, unpack is _from_gptq)

    def sized(M: int, K: int, N: int) -> Callable[[Draw], Inputs]:
        return functools.partial(generated, M=M, K=K, N=N, group_size=128)

    return ready(
        name,
        _by_dequantizing(unpack, in_fp32=False),
        _with_group_size,
        plain=_by_dequantizing(unpack, in_fp32=True),
        axes={
            **dict.fromkeys(("qweight", "scales", "qzeros"), ("depth", "column")),
            "a": ("row", "depth"),
            "y": ("row", "column"),
        },
        cases=(  # All are optional, since most kernels take only some dtypes, groups and widths.
            *in_each_dtype("odd-rows", sized(131, 384, 192), BF16, FP32, every_check=True, optional=True),
            *in_each_dtype("from-4096", sized(3, 4096, 64), *DTYPES, optional=True),
            *in_each_dtype("to-4096", sized(3, 256, 4096), FP16, optional=True),
            *in_each_dtype("tall", sized(1100, 128, 192), FP16, optional=True),
            *in_each_dtype("square-2048", sized(2048, 2048, 2048), optional=True, gpu_gib=2),
            past_32_bits(sized(2**19 + 128, 4096, 4096), "row", 32, gpu_gib=28, optional=True),
            Space(
                generated,
                sizes={
                    "M": (20, 1, 70, 2, 15, 16, 17, 64, 127, 128, 129, 257),
                    "K": (384, 128, 160, 32, 256, 640, 1056),
                    "N": (72, 192, 8, 64, 120, 136, 264),
                },
                options={"group_size": (128, 32, _ONE_GROUP), **options},
                regimes={
                    "regime": (
                        *("usual", "offset", "zero-rows", "outliers", "largest"),
                        *("extreme-codes", "signed-scales", "spare-room"),
                    )
                },
                allows=_is_in_whole_groups,
                fields=lambda choice: {"optional": True},
            ),
        ),
        **fields,
    )


GPTQ_MATMUL = _declared(
    "gptq_matmul",
    _from_gptq,
    {"zero_points": (True, False)},
    summary="gptq_matmul(a, qweight, scales, qzeros), with int4 weights packed as [K/8, N]",
    reference=reference.gptq_matmul,
)
AWQ_MATMUL = _declared(
    "awq_matmul",
    _from_awq,
    {},
    summary="awq_matmul(a, qweight, scales, qzeros), with int4 weights interleaved as [K, N/8]",
    reference=reference.awq_matmul,
)
