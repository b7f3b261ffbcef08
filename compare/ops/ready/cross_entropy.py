"""`cross_entropy`, with the signature of torch's."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jax_ref import ready as reference

from ...declare import Draw, Inputs, Kernel
from ..naming import BF16, DTYPES, FP16, FP32
from . import spaces
from .declaring import in_each_dtype, in_fp32, narrowed, past_32_bits, ready
from .signatures import standing_for


def _inputs(rows: int, classes: int, mean: float = 0, std: float = 1, **options: Any) -> Callable[[Draw], Inputs]:
    def draw_inputs(draw: Draw) -> Inputs:
        logits, target = draw.normal(rows, classes, mean=mean, std=std), draw.integers(rows, high=classes)
        target[0], target[1], target[2] = 0, classes - 1, logits[2].argmax()
        target[3::4] = options.get("ignore_index", -100)
        return {"input": logits, "target": target} | options

    return draw_inputs


def _few_classes_left(classes: int) -> Callable[[Draw], Inputs]:
    """As in constrained decoding, all but five classes are masked: the last five, the first, or five in the middle."""

    def draw_inputs(draw: Draw) -> Inputs:
        starts = torch.tensor([classes - 5, 0, classes // 2], device=draw.device)
        offsets = torch.arange(classes, device=draw.device) - starts[:, None]
        logits = draw.normal(3, classes, std=3).masked_fill((offsets < 0) | (offsets >= 5), -torch.inf)
        return {"input": logits, "target": starts + draw.integers(3, high=5)}

    return draw_inputs


def _in_either_dtype(kernel: Kernel) -> Kernel:
    @standing_for(kernel)
    def wrapper(logits: Tensor, target: Tensor, **options: object) -> object:
        return narrowed(kernel(logits, target, **options), logits.dtype)

    return wrapper


CROSS_ENTROPY = ready(
    "cross_entropy",
    F.cross_entropy,
    _in_either_dtype,
    summary="cross_entropy(input, target, ignore_index, reduction, label_smoothing), as torch's",
    reference=reference.cross_entropy,
    plain=in_fp32(F.cross_entropy),
    outputs=("loss",),
    axes={"input": ("token", "class"), "target": ("token",)},
    tile={"token": 1},
    differentiable=("input",),
    mutates=("input",),  # Liger writes the gradient over the logits.
    cases=(
        *in_each_dtype("mean", _inputs(13, 1003), BF16, FP32, every_check=True),
        *in_each_dtype("each-token", _inputs(13, 1003, std=3, reduction="none", ignore_index=7), FP32),
        *in_each_dtype("smoothed", _inputs(13, 1003, std=3, mean=2, label_smoothing=0.1), FP32),
        *in_each_dtype("sharp-sum", _inputs(13, 1003, std=40, reduction="sum"), FP16),  # exp overflows unless shifted
        *in_each_dtype("far-below-zero", _inputs(13, 1003, mean=-100), BF16),  # and here it underflows
        *in_each_dtype("vocabulary", _inputs(5, 50257, std=3, reduction="sum", label_smoothing=0.05), FP32),
        *in_each_dtype("llama-vocabulary", _inputs(3, 128256, std=3), *DTYPES),
        *in_each_dtype("few-classes-left", _few_classes_left(70000), FP32),
        *in_each_dtype("few-of-a-vocabulary-left", _few_classes_left(128256), BF16),
        *in_each_dtype("many-tokens", _inputs(4096, 1003, std=3), gpu_gib=2),
        past_32_bits(
            _inputs(16768, 128256, std=3, reduction="none"), "token", 8, gpu_gib=40, axes={"loss": ("token",)}
        ),
        spaces.CROSS_ENTROPY,
    ),
)
