"""The quantisers to fp4: MXFP4, under each of three rules for its scales, and NVFP4."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jax_ref import quantized as reference
from jax_ref.quantized import E2M1_MAX, E4M3_MAX, MX_GROUP, NV_GROUP

from ...declare import Draw, Inputs, Kernel, Op, Space
from ...declare.fp4 import FP4, MIDPOINTS, SIGN_BIT, SIZES, to_fp4
from ..naming import BF16, DTYPES, E4M3, FP32
from ..ready.declaring import in_each_dtype, past_32_bits, ready
from ..ready.signatures import standing_for
from . import groups
from .groups import a_few_rows_at_a_time, group_values, in_groups, joined, picked, powers_of_two, with_largest

_STEPS = (1.0, 1.5, 1.75)  # One rule or another takes the next scale where the largest value has this significand.
_EVEN_FIRST = (0, 2, 4, 6, 1, 3, 5, 7)


def _by_distance(x: Tensor) -> Tensor:
    """Do what `to_fp4` does in another way, and return bytes. Of two equal distances, `argmin` takes the first."""
    steps = torch.tensor(_EVEN_FIRST, dtype=torch.uint8).to(x.device)
    sizes = torch.tensor(SIZES).to(x.device)[steps.long()]
    nibbles = steps[(x.abs().clamp(max=E2M1_MAX)[..., None] - sizes).abs().argmin(-1)] + SIGN_BIT * (x < 0).byte()
    return nibbles[..., ::2] + 16 * nibbles[..., 1::2]


def _mxfp4(exponent_of: Callable[[Tensor], Tensor], pack: Callable[[Tensor], Tensor]) -> Kernel:
    @a_few_rows_at_a_time
    def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
        values = in_groups(x.float(), MX_GROUP)
        exponents = exponent_of(values.abs().amax(-1).double()).clamp(-127, 127)
        scaled = values * torch.exp2(-exponents).float()[..., None]
        return pack(joined(scaled, x.shape[-1])), (exponents + 127).byte()

    return quantize


def _nvfp4(pack: Callable[[Tensor], Tensor]) -> Kernel:
    @a_few_rows_at_a_time
    def quantize(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
        values = in_groups(x.float(), NV_GROUP)
        scales = (values.abs().amax(-1) / E2M1_MAX * global_scale).clamp(max=E4M3_MAX).to(E4M3)
        factors = torch.where(scales.float() > 0, global_scale / scales.float(), 0)
        return pack(joined(values * factors[..., None], x.shape[-1])), scales

    return quantize


def _is_in_bytes(x: object, shape: tuple[int, ...]) -> bool:
    return isinstance(x, Tensor) and x.element_size() == 1 and x.shape == shape


def _in_one_form(group_size: int, scale_dtype: torch.dtype) -> Callable[[Kernel], Kernel]:
    """Take the scales as any dtype of one byte, and clear what cannot change the values that the results stand for.

    That is the scale of a group of zeros, unless it is NaN, and in NVFP4 the values of a group whose scale is zero.
    """
    nan_bits = 0x7F if scale_dtype is E4M3 else 0xFF

    def translate(kernel: Kernel) -> Kernel:
        @standing_for(kernel)
        def cleared(x: Tensor, *others: Tensor) -> object:
            is_zero = ~in_groups(x != 0, group_size).any(-1)
            returned = kernel(x, *others)
            if not (isinstance(returned, tuple | list) and len(returned) == 2):
                return returned
            q, scales = returned
            if not (_is_in_bytes(q, (*x.shape[:-1], x.shape[-1] // 2)) and _is_in_bytes(scales, is_zero.shape)):
                return returned
            bits = scales.view(torch.uint8)
            if scale_dtype is E4M3:
                q.view(torch.uint8).masked_fill_(
                    (bits == 0).repeat_interleave(group_size // 2, -1)[..., : q.shape[-1]], 0
                )
            return q, bits.masked_fill_(is_zero & (bits & nan_bits != nan_bits), 0).view(scale_dtype)

        return cleared

    return translate


def _values(draw: Draw, rows: int, width: int, group_size: int, regime: str) -> Tensor:
    shape = rows, -(-width // group_size), group_size
    if regime == "ties":  # Each whole group's scale is a power of two, so its midpoints are exact.
        x = with_largest(draw, picked(draw, MIDPOINTS, *shape), E2M1_MAX)
    elif regime == "on-a-step":
        near = max(torch.finfo(draw.dtype).eps, 2.0**-12)  # Any nearer, and fp32's log2 could fall either way.
        edges = [step + offset for step in _STEPS for offset in (-near, 0, near)]
        x = with_largest(draw, draw.uniform(*shape, low=-0.9, high=0.9, dtype=FP32), picked(draw, edges, *shape[:2], 1))
    else:
        return group_values(draw, rows, width, group_size, regime)
    return joined(x * powers_of_two(draw, *shape[:2], 1, low=-5, high=5), width).to(draw.dtype)


def _mx_inputs(draw: Draw, rows: int, width: int, regime: str = "usual") -> Inputs:
    return {"x": _values(draw, rows, width, MX_GROUP, regime)}


def _nv_inputs(draw: Draw, rows: int, width: int, regime: str = "usual") -> Inputs:
    """The global scale usually takes the largest value to the top of both ranges."""
    x = _values(draw, rows, width, NV_GROUP, regime)
    if regime == "small-groups":  # Their scales are subnormal, or zero.
        sizes = powers_of_two(draw, rows, -(-width // NV_GROUP), 1, low=-18, high=0)
        x = joined(in_groups(x, NV_GROUP) * sizes, width).to(draw.dtype)
    calibrated = E4M3_MAX * E2M1_MAX / x.abs().amax().float().clamp(min=1e-30).reshape(1)
    others = {
        "ties": torch.ones_like(calibrated),
        "zeros": 1 + draw.uniform(1, dtype=FP32),
        "saturated": 16 * calibrated,
    }
    return {"x": x, "global_scale": others.get(regime, calibrated)}


def _declared(name: str, kernel: Kernel, inputs: Callable[..., Inputs], regimes: tuple[str, ...], **fields: Any) -> Op:
    group_size, scale_dtype = (MX_GROUP, torch.uint8) if inputs is _mx_inputs else (NV_GROUP, E4M3)

    def sized(rows: int, width: int) -> Callable[[Draw], Inputs]:
        return functools.partial(inputs, rows=rows, width=width)

    return ready(
        name,
        kernel,
        _in_one_form(group_size, scale_dtype),
        outputs=("q", "scales"),
        output_dtypes={"q": FP4, "scales": scale_dtype},
        axes=groups.AXES,
        cases=(
            *in_each_dtype("odd-rows", sized(37, 160), BF16, FP32, every_check=True, precision="fused"),
            *in_each_dtype("width-7168", sized(2, 7168), *DTYPES, precision="fused"),
            *in_each_dtype("many-rows", sized(70000, 128), precision="fused", gpu_gib=4),
            past_32_bits(sized(2**19 + 128, 4096), "token", 32, gpu_gib=40, precision="fused"),
            Space(
                inputs,
                sizes={"rows": groups.ROWS, "width": (256, 96, 70, 2, 32, 64, 1024, 1100)},
                regimes={"regime": (*groups.REGIMES, *regimes)},
                allows=lambda choice: choice["width"] % 2 == 0,
                fields=lambda choice: {"precision": "fused", "optional": choice["width"] % group_size > 0},
            ),
        ),
        **fields,
    )


def _exponent(steps_up: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A rule for the scale, from the largest value as one between 4 and 8. A GPU's log2 is not exact enough."""

    def exponent_of(largest: Tensor) -> Tensor:
        fraction, exponent = largest.frexp()
        return torch.where(largest > 0, exponent.double() - 3 + steps_up(8 * fraction), -torch.inf)

    return exponent_of


_RULES: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "quantize_mxfp4": ("rounded down", _exponent(torch.zeros_like)),
    "quantize_mxfp4_even": ("rounded to nearest", _exponent(lambda x: x >= 7)),
    "quantize_mxfp4_rceil": ("rounded up", _exponent(lambda x: x > E2M1_MAX)),
}
QUANTIZE_MXFP4 = [
    _declared(
        name,
        _mxfp4(exponent_of, to_fp4),
        _mx_inputs,
        ("on-a-step",),
        summary=f"{name}(x): packed fp4, and an e8m0 scale for each 32 values, {how}",
        reference=getattr(reference, name),
        plain=_mxfp4(exponent_of, _by_distance),
    )
    for name, (how, exponent_of) in _RULES.items()
]
QUANTIZE_NVFP4 = _declared(
    "quantize_nvfp4",
    _nvfp4(to_fp4),
    _nv_inputs,
    ("saturated", "small-groups"),
    summary="quantize_nvfp4(x, global_scale): packed fp4, and an e4m3 scale for each 16 values",
    reference=reference.quantize_nvfp4,
    plain=_nvfp4(_by_distance),
)
