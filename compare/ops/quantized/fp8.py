"""`quantize_fp8`: e4m3, with one fp32 scale for each group along the last axis."""

from collections.abc import Callable

from torch import Tensor

from jax_ref import quantized as reference
from jax_ref.quantized import E4M3_MAX

from ...declare import Draw, Inputs, Space
from ...declare.case import Choice
from ..naming import BF16, DTYPES, E4M3, FP16, FP32
from ..ready.declaring import in_each_dtype, past_32_bits, ready
from . import groups
from .groups import a_few_rows_at_a_time, group_values, in_groups, joined, picked, powers_of_two, with_largest

# Each lies midway between two values of e4m3. These four come through `x / largest * 448` exactly too.
_MIDPOINTS = (17, 19, 23, 27)


@a_few_rows_at_a_time
def _by_division(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    values = in_groups(x.float(), group_size)
    scales = values.abs().amax(-1).clamp(min=1e-10) / E4M3_MAX
    return joined(values / scales[..., None], x.shape[-1]).to(E4M3), scales


@a_few_rows_at_a_time
def _by_the_reciprocal(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    values = in_groups(x.float(), group_size)
    largest = values.abs().amax(-1).clamp(min=1e-10)
    return joined(values * (E4M3_MAX / largest[..., None]), x.shape[-1]).to(E4M3), largest * (1 / E4M3_MAX)


def _ties(draw: Draw, rows: int, width: int, group_size: int) -> Tensor:
    """Each whole group has the scale 1, so its midpoints are exact."""
    shape = rows, -(-width // group_size), group_size
    midpoints = picked(draw, _MIDPOINTS, *shape) * powers_of_two(draw, *shape, low=-10, high=4)
    return joined(with_largest(draw, midpoints, E4M3_MAX), width).to(draw.dtype)


def _generated(draw: Draw, rows: int, width: int, group_size: int, regime: str) -> Inputs:
    if regime == "ties":
        return {"x": _ties(draw, rows, width, group_size), "group_size": group_size}
    return {"x": group_values(draw, rows, width, group_size, regime), "group_size": group_size}


def _fields(choice: Choice) -> dict[str, object]:
    """Most kernels take only whole groups, of a power of two."""
    is_odd = choice["width"] % choice["group_size"] or choice["group_size"].bit_count() > 1
    return {"precision": "fused", "optional": bool(is_odd)}


def _inputs(*shape: int, group_size: int = 128) -> Callable[[Draw], Inputs]:
    return lambda draw: {"x": draw.normal(*shape), "group_size": group_size}


_BATCHED = {name: ("batch", *axes) for name, axes in groups.AXES.items()}
QUANTIZE_FP8 = ready(
    "quantize_fp8",
    _by_division,
    summary="quantize_fp8(x, group_size): x / scale in e4m3, and the scales",
    reference=reference.quantize_fp8,
    plain=_by_the_reciprocal,
    outputs=("q", "scales"),
    output_dtypes={"q": E4M3, "scales": FP32},
    axes=groups.AXES,
    cases=(
        *in_each_dtype("three-groups", _inputs(37, 384), BF16, FP32, every_check=True, precision="fused"),
        *in_each_dtype("width-7168", _inputs(2, 7168), *DTYPES, precision="fused"),
        *in_each_dtype("whole-rows", _inputs(3, 4096, group_size=4096), BF16, precision="fused", optional=True),
        *in_each_dtype("odd-groups", _inputs(5, 480, group_size=96), FP16, precision="fused", optional=True),
        *in_each_dtype("batched", _inputs(2, 3, 256), BF16, precision="fused", optional=True, axes=_BATCHED),
        *in_each_dtype("many-rows", _inputs(70000, 256), precision="fused", gpu_gib=4),
        past_32_bits(_inputs(2**19 + 128, 4096), "token", 32, gpu_gib=24, precision="fused"),
        Space(
            _generated,
            sizes={"rows": groups.ROWS, "width": (256, 300, 640, 1, 31, 127, 129, 1024, 1100)},
            options={"group_size": (128, 32, 64)},
            regimes={"regime": groups.REGIMES},
            fields=_fields,
        ),
    ),
)
