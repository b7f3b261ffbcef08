"""`topk_router`: a softmax over the experts, and then each token's best k."""

from collections.abc import Callable

import torch
from torch import Tensor

from jax_ref import quantized as reference

from ...declare import Draw, Inputs, Space
from ...declare.case import Choice
from ..naming import BF16, DTYPES, FP16, FP32
from ..ready.declaring import in_each_dtype, past_32_bits, ready
from ..regimes import largest, with_spare_room, with_special_rows

_EXTREMES = ("lowest", "highest")  # They go past any constant that stands in for infinity.
_REGIMES = ("usual", "ties", "zero-rows", "close", "sharp", "one-winner", "masked", "far-below-zero", "far-above-zero")


def _softmax_first(logits: Tensor, k: int, *, renormalize: bool) -> tuple[Tensor, Tensor]:
    weights, ids = logits.softmax(-1, dtype=FP32).topk(k)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids


def _choice_first(logits: Tensor, k: int, *, renormalize: bool) -> tuple[Tensor, Tensor]:
    wide = logits.float()
    best, ids = wide.topk(k, sorted=False)
    return best.softmax(-1) if renormalize else wide.softmax(-1).gather(-1, ids), ids.int()


def _logits(draw: Draw, tokens: int, experts: int, k: int, regime: str) -> Tensor:
    x = draw.normal(tokens, experts, std=2, dtype=FP32)
    winners = draw.integers(tokens, 1, high=experts)
    winners[0] = experts - 1
    if regime == "ties":
        x = (x / 2).round()
    elif regime == "zero-rows":  # as the padding of a batch has them
        x = with_special_rows(x, regime, 0)
    elif regime == "close":  # Their probabilities would be equal in 16 bits.
        x = x / 1024
    elif regime == "sharp":
        x = x * 4
    elif regime == "one-winner":  # In every second row, all other probabilities underflow to zero.
        x[::2] = x.scatter(1, winners, 200)[::2]
    elif regime == "masked":  # As under grouped routing, only a few more than k are left, side by side.
        x = x.masked_fill((torch.arange(experts, device=draw.device) - winners) % experts > k + 1, -torch.inf)
    elif regime in ("far-below-zero", "far-above-zero"):  # exp underflows, or overflows, unless they are shifted.
        x = x + (-120 if regime == "far-below-zero" else 120)
    elif regime in _EXTREMES:
        low, high, winner = (-4, -2, -1) if regime == "lowest" else (1, 2, 4)
        x = draw.uniform(tokens, experts, low=low, high=high, dtype=FP32).scatter(1, winners, winner)
        x = x * largest(draw.dtype, 124, 13)
    x = x.to(draw.dtype)
    return with_spare_room(x, 0, 1) if regime == "spare-room" else x


def _generated(draw: Draw, tokens: int, experts: int, k: int, renormalize: bool, regime: str) -> Inputs:
    return {"logits": _logits(draw, tokens, experts, k, regime), "k": k, "renormalize": renormalize}


def _fields(choice: Choice) -> dict[str, object]:
    return {"precision": "fused", "gradients": choice["regime"] not in _EXTREMES}


def _inputs(tokens: int, experts: int, k: int, renormalize: bool, regime: str = "usual") -> Callable[[Draw], Inputs]:
    return lambda draw: _generated(draw, tokens, experts, k, renormalize, regime)


def _many_tokens(draw: Draw) -> Inputs:
    return {"logits": draw.normal(2**21 + 128, 1024, std=2), "k": 8, "renormalize": True}


TOPK_ROUTER = ready(
    "topk_router",
    _softmax_first,
    summary="topk_router(logits, k, renormalize): fp32 weights and their ids, in any order",
    reference=reference.topk_router,
    kernel_form=reference.topk_router_by_logsumexp,
    plain=_choice_first,
    outputs=("weights", "ids"),
    output_dtypes={"weights": FP32},
    unordered=("ids",),
    axes={"logits": ("token", "expert"), "weights": ("token", "choice"), "ids": ("token", "choice")},
    differentiable=("logits",),
    cases=(
        *in_each_dtype("qwen3", _inputs(37, 128, 8, True), *DTYPES, every_check=True, precision="fused"),
        *in_each_dtype("mixtral", _inputs(37, 8, 2, True), BF16, precision="fused"),
        *in_each_dtype("1024-experts", _inputs(9, 1024, 10, False), BF16, FP32, precision="fused"),
        *in_each_dtype("ties-of-1024", _inputs(9, 1024, 10, False, "ties"), BF16, precision="fused"),
        *in_each_dtype("every-expert", _inputs(9, 4, 4, False), FP16, precision="fused"),
        *in_each_dtype("many-tokens", _inputs(70000, 64, 6, True), precision="fused", gpu_gib=4),
        past_32_bits(_many_tokens, "token", 64, gpu_gib=60, precision="fused"),
        Space(
            _generated,
            sizes={
                "tokens": (21, 1, 33, 2, 15, 16, 17, 127, 128, 129),
                "experts": (60, 160, 9, 2, 8, 31, 32, 33, 64, 256, 384, 512, 1000),
                "k": (4, 1, 6, 2, 3, 8, 10),
            },
            options={"renormalize": (False, True)},
            regimes={"regime": (*_REGIMES, *_EXTREMES, "spare-room")},
            allows=lambda choice: choice["k"] <= choice["experts"],
            fields=_fields,
        ),
    ),
)
