"""The generated cases of the ready ops. An option that has its usual value is not passed."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from ...declare import Draw, Inputs, Space
from ...declare.case import Choice
from ...declare.space import CALLS
from ..naming import FP32
from ..regimes import bounds, extreme, half_tile_bounds, largest, with_spare_room, with_special_rows
from .drawing import (
    EXTREMES,
    HEADS,
    OFF_OR_ON,
    ROWS,
    VALUES,
    WIDTHS,
    no_backward_at_extremes,
    queries_and_keys,
    unusual,
    values,
)


def _attention(draw: Draw, regime: str, **choice: Any) -> Inputs:
    B, H, T, D = (choice[name] for name in "BHTD")
    keys = (B, H, T + choice["more_keys"], D)
    query, key = queries_and_keys(draw, regime, (B, H * choice["group"], T, D), keys)
    inputs: Inputs = {"query": query, "key": key, "value": values(draw, regime, *keys, axis=2)}
    if choice["window"]:
        inputs["window_size"] = (choice["T"] // 3, 0 if choice["is_causal"] else 2)
    if choice["group"] > 1:
        inputs["enable_gqa"] = True
    return inputs | unusual(choice, is_causal=False, scale=None)


def _attention_allows(choice: Choice) -> bool:
    if choice["window"] and choice["regime"] in EXTREMES:  # A window may hold no winner.
        return False
    # Libraries differ on where a mask lies when there are more keys than queries.
    return not (choice["more_keys"] and (choice["window"] or choice["is_causal"]))


ATTENTION = Space(
    _attention,
    sizes={"T": (70, *ROWS[1:]), "D": HEADS, "B": (1, 2, 3), "H": (2, 1, 3)},
    options={
        "is_causal": OFF_OR_ON,
        "scale": (None, 0.3),
        "window": OFF_OR_ON,
        "group": (1, 3),
        "more_keys": (0, 59),
    },
    regimes={
        "regime": (*VALUES, "sharp", "offset", "repeated-keys", "all-scores-low", "lowest", "highest", "spare-room")
    },
    allows=_attention_allows,
    fields=no_backward_at_extremes,
)


def _norm(bias: bool, draw: Draw, rows: int, width: int, eps: float, regime: str) -> Inputs:
    x, weight = values(draw, regime, rows, width), draw.normal(width, mean=1)
    if regime == "zero-weights":
        weight[::2] = 0
    elif regime == "largest":  # The sum of a row's squares just fits.
        x *= largest(draw.dtype, 55, 12)
    return {"x": x, "weight": weight} | ({"bias": draw.normal(width)} if bias else {}) | {"eps": eps}


RMS_NORM, LAYER_NORM = (
    Space(
        functools.partial(_norm, bias),
        sizes={"rows": ROWS, "width": tuple(n for n in WIDTHS if n > 2)},
        options={"eps": (1e-6, 0.1)},
        regimes={"regime": (*VALUES, "offset", "zero-weights", "largest", "spare-room")},
        fields=no_backward_at_extremes,
    )
    for bias in OFF_OR_ON
)


def _swiglu(draw: Draw, rows: int, width: int, regime: str) -> Inputs:
    of_gate, of_up = ("usual", regime) if regime == "huge" else (regime, "usual")
    gate, up = values(draw, of_gate, rows, width), values(draw, of_up, rows, width)
    if regime == "saturated":  # exp overflows on either side.
        gate *= 60
    elif regime == "largest":
        gate *= largest(draw.dtype, 120, 10)
    return {"gate": gate, "up": up}


SWIGLU = Space(
    _swiglu,
    sizes={"rows": ROWS, "width": (*WIDTHS, 1)},
    regimes={"regime": (*VALUES, "saturated", "largest", "spare-room")},
    fields=no_backward_at_extremes,
)


def _extreme_logits(draw: Draw, target: torch.Tensor, classes: int, regime: str) -> torch.Tensor:
    """Each row has one clear winner. That is its target, but in the first row, so that the losses' sum still fits."""
    low, high, winner = (-4, -2, -1) if regime == "lowest" else (1, 2, 4)
    logits, winners = draw.uniform(len(target), classes, low=low, high=high), target.clone()
    winners[0] = 0
    return logits.scatter_(1, winners[:, None], winner) * largest(draw.dtype, 124, 13)


def _cross_entropy(draw: Draw, rows: int, classes: int, regime: str, **choice: Any) -> Inputs:
    logits, target = values(draw, regime, rows, classes) * 3, draw.integers(rows, high=classes)
    target[0] = classes - 1
    if regime == "confident":
        logits[torch.arange(rows), target] += 12
    elif regime == "masked-classes":
        logits[:, : classes // 2], target = -torch.inf, target.clamp(min=classes // 2)
    elif regime == "few-classes-left":
        logits[:, :-5], target = -torch.inf, target.clamp(min=classes - 5)
    elif regime == "sharp":  # exp overflows unless the logits are shifted.
        logits *= 13
    elif regime == "far-below-zero":  # Here it underflows.
        logits -= 120
    elif regime in EXTREMES:
        logits = _extreme_logits(draw, target, classes, regime)
    elif regime == "spare-room":
        logits = with_spare_room(logits, 0, 1)
    if regime != "none-ignored":
        target[1 :: 1 if regime == "one-counts" else 4] = choice["ignore_index"]
    return {"input": logits, "target": target} | unusual(
        choice, ignore_index=-100, reduction="mean", label_smoothing=0.0
    )


_NOT_SMOOTHED = ("masked-classes", "few-classes-left", "lowest", "highest")  # The sum over a row would be infinite.
CROSS_ENTROPY = Space(
    _cross_entropy,
    sizes={"rows": ROWS, "classes": (*WIDTHS, 33000)},
    options={"ignore_index": (-100, 0), "reduction": ("mean", "sum", "none"), "label_smoothing": (0.0, 0.1)},
    regimes={
        "regime": (
            "usual",
            "zero-rows",
            "outliers",
            "confident",
            "masked-classes",
            "none-ignored",
            "one-counts",
            "few-classes-left",
            "sharp",
            "far-below-zero",
            "lowest",
            "highest",
            "spare-room",
        )
    },
    allows=lambda choice: (
        choice["rows"] * choice["classes"] < 2**20
        and not (choice["regime"] in _NOT_SMOOTHED and choice["label_smoothing"])
    ),
    fields=no_backward_at_extremes,
)


def _rope(
    draw: Draw, B: int, T: int, H: int, D: int, group: int, own_positions: bool, dense: bool, regime: str
) -> Inputs:
    q, k = (values(draw, regime, B, T, heads, D, axis=1).transpose(1, 2) for heads in (H * group, H))
    positions = draw.integers(B if own_positions else 1, T, 1, high=100_000)
    angles = (positions * 1e4 ** (-torch.arange(0, D, 2, device=draw.device).double() / D)).repeat(1, 1, 2)
    q, k = (x.contiguous() if dense else x for x in (q, k))
    cos, sin = angles.cos().to(draw.dtype), angles.sin().to(draw.dtype)
    if regime == "largest":
        q, k = (x * largest(draw.dtype, 123, 12) for x in (q, k))
    elif regime == "spare-room":  # They are the start of a table for the longest context.
        cos, sin = with_spare_room(cos, 1), with_spare_room(sin, 1)
    return {"q": q, "k": k, "cos": cos, "sin": sin}


ROPE = Space(
    _rope,
    sizes={"T": (9, *ROWS[1:10]), "D": HEADS, "B": (2, 1, 3), "H": (2, 1, 3, 5)},
    options={"group": (1, 3), "own_positions": OFF_OR_ON, "dense": OFF_OR_ON},
    regimes={"regime": (*VALUES, "largest", "spare-room")},
    allows=lambda choice: choice["D"] % 2 == 0,
    fields=no_backward_at_extremes,
)


def _matmul(draw: Draw, M: int, K: int, N: int, a_transposed: bool, b_transposed: bool, regime: str) -> Inputs:
    a, b = values(draw, regime, M, K), draw.normal(K, N, mean=2.0 if regime == "offset" else 0.0, std=0.25)
    if regime == "largest":
        a *= largest(draw.dtype, 118, 9)
    elif regime == "spare-room":
        b = with_spare_room(b, 0, 1)
    return {"a": a.T.contiguous().T if a_transposed else a, "b": b.T.contiguous().T if b_transposed else b}


MATMUL = Space(
    _matmul,
    sizes={"M": (70, *ROWS[1:]), "K": (*WIDTHS[:-2], 1), "N": (45, *ROWS[:0:-1])},
    options={"a_transposed": OFF_OR_ON, "b_transposed": OFF_OR_ON},
    regimes={"regime": (*VALUES, "offset", "largest", "spare-room")},
    fields=no_backward_at_extremes,
)

_DECAYS = {"repeated-keys": 0.02, "no-decay": 0.0, "fast-decay": 3.0, "saturated-decay": 100.0}


def _is_packed(choice: Choice) -> bool:
    return bool(choice["cu_seqlens"] or choice["regime"] == "half-tiles")


def _gated_delta_rule(draw: Draw, B: int, T: int, H: int, K: int, V: int, regime: str, **choice: Any) -> Inputs:
    q, k, repeated = draw.normal(B, T, H, K), draw.normal(B, T, H, K), regime == "repeated-keys"
    if repeated:
        k = draw.normal(B, 1, H, K) + 0.02 * k
    if not choice["use_qk_l2norm_in_kernel"]:
        q, k = (F.normalize(x.float(), dim=-1).to(x.dtype) for x in (q, k))
    if regime != "outliers":
        q, k = (with_special_rows(x, regime, 1) for x in (q, k))
    g = -_DECAYS.get(regime, 0.1) * F.softplus(draw.normal(B, T, H, dtype=FP32))
    inputs = {"q": q, "k": k, "v": values(draw, regime, B, T, H, V, axis=1), "g": g}
    inputs["beta"] = draw.uniform(B, T, H, low=0.9 if repeated else 0)
    if regime == "largest":
        inputs["v"] *= largest(draw.dtype, 112, 9)
    sequences = B
    if _is_packed(choice | {"regime": regime}):
        inputs["cu_seqlens"] = half_tile_bounds(T) if regime == "half-tiles" else bounds(T, 3)
        sequences = len(inputs["cu_seqlens"]) - 1
    if choice["initial_state"]:
        size = 0.5 * extreme(regime, draw.dtype)
        inputs["initial_state"] = draw.normal(sequences, H, K, V, std=size, dtype=FP32)
    return inputs | unusual(choice, scale=None, output_final_state=False, use_qk_l2norm_in_kernel=False)


def _delta_rule_allows(choice: Choice) -> bool:
    if choice["regime"] == "half-tiles" and choice["T"] <= 64:  # There would be no half tile off a tile's edge.
        return False
    return choice["B"] == 1 or not _is_packed(choice)


GATED_DELTA_RULE = Space(
    _gated_delta_rule,
    sizes={"T": (75, *ROWS[1:]), "K": (32, 16, 40, 64, 128), "V": (32, 64, 24, 16, 128), "B": (1, 2), "H": (2, 1, 3)},
    options={
        **dict.fromkeys(("initial_state", "output_final_state", "use_qk_l2norm_in_kernel"), (True, False)),
        **{"cu_seqlens": OFF_OR_ON, "scale": (None, 0.5)},
    },
    regimes={"regime": (*VALUES, *_DECAYS, "largest", "spare-room", "half-tiles")},
    calls=tuple(CALLS),
    allows=_delta_rule_allows,
    fields=no_backward_at_extremes,
)
