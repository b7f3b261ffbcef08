"""`swiglu`: silu(gate) * up."""

from collections.abc import Callable

import torch.nn.functional as F

from jax_ref import ready as reference

from ...declare import Draw, Inputs
from ..naming import BF16, DTYPES, FP16, FP32
from . import spaces
from .declaring import in_each_dtype, in_fp32, past_32_bits, ready


def _inputs(rows: int, width: int, mean: float = 0, std: float = 1) -> Callable[[Draw], Inputs]:
    return lambda draw: {"gate": draw.normal(rows, width, mean=mean, std=std), "up": draw.normal(rows, width)}


SWIGLU = ready(
    "swiglu",
    lambda gate, up: F.silu(gate) * up,
    summary="swiglu(gate, up)",
    reference=reference.swiglu,
    plain=in_fp32(lambda gate, up: gate * gate.sigmoid() * up),
    axes=dict.fromkeys(("gate", "up", "y"), ("token", "channel")),
    differentiable=("gate", "up"),
    mutates=("gate", "up"),  # Liger writes their gradients over them.
    cases=(
        *in_each_dtype("odd-width", _inputs(21, 300), BF16, FP32, every_check=True),
        *in_each_dtype("saturated", _inputs(21, 300, std=60), FP16),  # exp overflows on either side
        *in_each_dtype("negative", _inputs(21, 300, mean=-6), FP32),
        *in_each_dtype("width-4096", _inputs(3, 4096), *DTYPES),
        *in_each_dtype("wide", _inputs(5, 28672), *DTYPES),
        past_32_bits(_inputs(149888, 14336), "token", 16, gpu_gib=60),
        spaces.SWIGLU,
    ),
)
