"""`linear_cross_entropy`: a model's last projection and its loss, in one kernel that never holds all the logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jax_ref import serving as reference

from ...declare import Draw, Inputs, Kernel, Space
from ...declare.case import Choice
from ..naming import BF16, DTYPES, FP16, FP32
from ..regimes import with_spare_room
from .binding import Binding, Spelling, argument
from .declaring import in_each_dtype, in_fp32, narrowed, past_32_bits, ready_with
from .drawing import OFF_OR_ON, ROWS, unusual, usual_but, values

_SPELLINGS = (
    argument("input", "_input", "x", "hidden_states", "hidden"),
    # In torch's function, `weight` is that of the classes.
    Spelling(("linear_weight", "lin_weight", "weight"), lambda arguments: arguments["weight"], ("weight",)),
    argument("target", "targets", "labels"),
    argument("bias", "linear_bias"),
    argument("ignore_index", overrides=True),
    argument("reduction", overrides=True),
    argument("label_smoothing"),
    argument("softcap", "logit_softcapping", "logit_softcap", "final_logit_softcapping", "soft_cap"),
)


def _adapt(kernel: Kernel) -> Kernel:
    binding = Binding(kernel, reference.linear_cross_entropy, _SPELLINGS)
    return binding.as_kernel(lambda given: narrowed(binding.call(given), given["input"].dtype))


def _unfused(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    softcap: float | None = None,
    **options: Any,
) -> Tensor:
    logits = F.linear(input, weight, None if bias is None else bias.to(input.dtype)).float()
    return F.cross_entropy(softcap * (logits / softcap).tanh() if softcap else logits, target, **options)


def _is_ignored(draw: Draw, rows: int, regime: str) -> Tensor:
    """Usually a prompt is ignored, and then ever more tokens. So no two chunks count equally, however they are cut."""
    place = torch.arange(rows, device=draw.device)
    if regime in ("none-ignored", "all-ignored"):
        return torch.full_like(place, regime == "all-ignored", dtype=torch.bool)
    if regime == "one-counts":
        return place != rows - 1
    if regime == "padded":
        return place > rows // 3
    ignored = (place < rows // 4) | (draw.uniform(rows, dtype=FP32) < 0.6 * (place / rows) ** 2)
    ignored[rows // 4 : rows // 4 + 3] = ignored[-1] = False
    return ignored


def _inputs(draw: Draw, rows: int, width: int, classes: int, regime: str, **choice: Any) -> Inputs:
    size = {"sharp": 60.0, "flat": 0.02}.get(regime, 2.0)  # of a logit. `exp` overflows on the sharp ones.
    input, weight = values(draw, regime, rows, width), draw.normal(classes, width, std=size * width**-0.5)
    target, ignored = draw.integers(rows, high=classes), _is_ignored(draw, rows, regime)
    tile_edge = 2 ** ((classes - 1).bit_length() - 1)
    for row, edge in zip((~ignored).nonzero()[:, 0], (classes - 1, 0, tile_edge, tile_edge - 1), strict=False):
        target[row] = edge
    if regime == "confident":
        input += 2 * weight[target]
    elif regime == "far-below-zero":  # Here `exp` underflows.
        input[:, 0], weight[:, 0] = 8, -14
    elif regime == "one-class":  # Every row adds to the same row of the weight's gradient.
        target[:] = classes - 1
    elif regime == "spare-room":
        weight = with_spare_room(weight, 0, 1)
    target[ignored] = choice["ignore_index"]
    inputs: Inputs = {"input": input, "weight": weight, "target": target}
    if choice["bias"]:
        inputs["bias"] = draw.normal(classes)
    return inputs | unusual(choice, ignore_index=-100, reduction="mean", label_smoothing=0.0, softcap=None)


def _allows(choice: Choice) -> bool:
    if choice["regime"] == "all-ignored" and choice["reduction"] == "mean":  # Libraries give NaN or 0.
        return False
    if choice["regime"] == "far-below-zero" and choice["softcap"]:  # No gradient would be left.
        return False
    return choice["classes"] * max(choice["rows"], choice["width"]) < 2**19


_SPACE = Space(
    _inputs,
    sizes={
        "rows": (37, *ROWS[1:]),
        "width": (48, 40, 129, 16, 32, 64, 128, 200),
        "classes": (203, 33, 300, 7, 64, 127, 128, 129, 1024, 1025, 8200),
    },
    options={
        "bias": OFF_OR_ON,
        "ignore_index": (-100, 0),
        "reduction": ("mean", "sum", "none"),
        "label_smoothing": (0.0, 0.1),
        "softcap": (None, 4.0),
    },
    regimes={
        "regime": (
            *("usual", "none-ignored", "padded", "one-counts", "all-ignored", "one-class"),
            *("zero-rows", "flat", "confident", "sharp", "far-below-zero", "spare-room"),
        )
    },
    allows=_allows,
)


def _huge(rows: int, width: int, classes: int) -> Callable[[Draw], Inputs]:
    def draw_inputs(draw: Draw) -> Inputs:
        input, weight = draw.normal(rows, width), draw.normal(classes, width, std=2 * width**-0.5)
        return {"input": input, "weight": weight, "target": draw.integers(rows, high=classes), "reduction": "none"}

    return draw_inputs


_EVERY_OPTION: dict[str, Any] = {"bias": True, "label_smoothing": 0.1, "softcap": 30.0}
_EACH_TOKEN: dict[str, Any] = {"frozen": ("weight",), "axes": {"loss": ("token",)}}
LINEAR_CROSS_ENTROPY = ready_with(
    _adapt,
    "linear_cross_entropy",
    _unfused,
    in_fp32(_unfused),
    summary="linear_cross_entropy(input, weight, target, bias, ignore_index, reduction, label_smoothing, softcap)",
    reference=reference.linear_cross_entropy,
    kernel_form=reference.linear_cross_entropy_with_stored_logits,
    outputs=("loss",),
    axes={"input": ("token", "channel"), "weight": ("class", "channel"), "target": ("token",), "bias": ("class",)},
    differentiable=("input", "weight", "bias"),
    cases=(
        *in_each_dtype("with-bias", usual_but(_SPACE, bias=True), FP32, BF16, every_check=True),
        *in_each_dtype("every-option", usual_but(_SPACE, ignore_index=7, **_EVERY_OPTION), FP32),
        *in_each_dtype("width-4096", usual_but(_SPACE, rows=5, width=4096, classes=40), *DTYPES),
        *in_each_dtype("gpt2-vocabulary", usual_but(_SPACE, rows=5, width=16, classes=50257, **_EVERY_OPTION), FP32),
        *in_each_dtype("llama-vocabulary", usual_but(_SPACE, rows=5, width=16, classes=128256), BF16, FP16),
        # It is longer than the usual chunks, and a 16-bit sum of their gradients shows.
        *in_each_dtype("many-chunks", usual_but(_SPACE, rows=4200, width=256, classes=24, regime="flat"), BF16),
        *in_each_dtype("llama-1b", usual_but(_SPACE, rows=512, width=2048, classes=128256), gpu_gib=40),
        past_32_bits(_huge(2**19 + 128, 4096, 200), "token", 32, gpu_gib=32, **_EACH_TOKEN),
        past_32_bits(_huge(16800, 64, 128256), "token", 32, gpu_gib=48, name="logits-past-2^31", **_EACH_TOKEN),
        _SPACE,
    ),
)
