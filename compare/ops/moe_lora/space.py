"""The generated cases of `moe_lora`."""

import dataclasses
from typing import Any

import torch

from ...declare import Draw, Inputs, Space
from ...declare.case import Choice
from ..naming import FP32
from ..regimes import extreme, with_special_rows
from .inputs import MoeInputs
from .shards import BASE

_OPTIONS = {
    "adapters": ("alike", "own-ranks", "down-only"),
    "fp32_adapters": (False, True),
    "int32_ids": (False, True),
    "fp32_weights": (True, False),
}
_ROUTINGS = ("one-expert", "skewed", "repeated-ids", "skipped-ids", "all-skipped", "nan-padding")
_VALUES = ("zero-rows", "outliers", "zero-b", "saturated", "signed-weights", "small")


def _routed(draw: Draw, ids: torch.Tensor, E: int, regime: str) -> torch.Tensor:
    coins = draw.uniform(*ids.shape, dtype=FP32)
    if regime == "one-expert":
        ids = torch.full_like(ids, E - 1)
    elif regime == "skewed":
        ids = ids.where(coins < 0.15, E - 1)
    elif regime == "repeated-ids":
        ids[::2] = ids[::2, :1]
    elif regime == "skipped-ids":
        ids = ids.where(coins > 0.4, torch.where(coins < 0.1, E, torch.where(coins < 0.2, E + 256, -1)))
    elif regime in ("all-skipped", "nan-padding"):
        ids[:: 1 if regime == "all-skipped" else 4] = -1
    return ids


def _inputs(draw: Draw, regime: str, adapters: str, **c: Any) -> Inputs:
    r = c["r"]
    ranks: Any = {"own-ranks": (r, r + 3, 2 * r), "down-only": (0, 0, r)}.get(adapters, r)
    sizes = MoeInputs(c["T"], c["E"], c["H"], c["I"], c["k"], ranks)
    x = dataclasses.replace(sizes, zero_b=regime == "zero-b", fp32_adapters=c["fp32_adapters"])(draw)
    ids = _routed(draw, x["expert_ids"], c["E"], regime)
    weights = x["weights"].to(FP32 if c["fp32_weights"] else draw.dtype)
    if regime == "signed-weights":
        weights[::3] = 0
        weights[1::3] *= -1
    tokens = with_special_rows(x["input_data"], regime, 0) * extreme(regime, draw.dtype) ** 0.5
    if regime == "nan-padding":
        tokens[::4] = torch.nan
    if regime == "saturated":  # exp(-gate) overflows fp32.
        x["gate_proj"] *= 64
    return x | {
        "input_data": tokens,
        "expert_ids": ids.to(torch.int32 if c["int32_ids"] else torch.int64),
        "weights": weights,
    }


def _allows(c: Choice) -> bool:
    """The limits keep a case within a few seconds, in the interpreter and in the reference."""
    blocks, H, I = min(c["E"], c["T"] * c["k"]) + c["T"] * c["k"] // 16, c["H"], c["I"]
    weights = c["E"] * (H * I + c["r"] * (H + I))
    return c["k"] <= c["E"] and blocks * max(64, H) * max(64, I) <= 2**19 and weights <= 700_000


def _fields(c: Choice) -> dict[str, Any]:
    """The backward is most of the time that it takes to compile the reference, and an edit shows in the forward."""
    return {
        "frozen": BASE,
        "gradients": c["calls"] != "edited",
        "optional": c["adapters"] != "alike" or c["fp32_adapters"],
    }


SPACE = Space(
    _inputs,
    sizes={
        "T": (19, 1, 33, 2, 15, 16, 17, 63, 64, 65, 129, 257),
        "E": (3, 1100, 8, 1, 64, 127, 128, 129, 257, 2100),
        "H": (24, 16, 65, 1, 32, 64, 127, 128, 129, 256),
        "I": (18, 16, 33, 1, 32, 64, 65, 128, 129, 256),
        "k": (2, 1, 3, 8, 9),
        "r": (4, 1, 17, 8, 16, 32, 33, 60),
    },
    options=_OPTIONS,
    regimes={"regime": ("usual", *_ROUTINGS, *_VALUES)},
    every_size=False,
    allows=_allows,
    fields=_fields,
    calls=("once", "edited", "held", "twice", "strided"),
)
