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

_OFF_OR_ON = (False, True)
_ROWS = (21, 1, 33, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 257)
_WIDTHS = (96, 300, 129, 2, 31, 32, 33, 64, 127, 128, 1023, 1024, 1025, 4097, 8200)
_HEADS = (64, 40, 32, 8, 16, 80, 96, 128, 256)
_VALUES = ("usual", "zero-rows", "tiny-rows", "outliers", "huge", "small")
# These go as far as fp32 can hold, past any constant that stands in for infinity. That leaves no room for a backward.
_EXTREMES = ("lowest", "highest", "largest")


def _fields(choice: Choice) -> dict[str, object]:
    return {"gradients": choice["regime"] not in _EXTREMES}


def _values(draw: Draw, regime: str, *shape: int, axis: int = 0) -> torch.Tensor:
    x = draw.normal(*shape, mean=8.0 if regime == "offset" else 0.0)
    x = with_special_rows(x, regime, axis) * extreme(regime, draw.dtype)
    return with_spare_room(x, axis, -1) if regime == "spare-room" else x


def _unusual(choice: Choice, **usual: object) -> Inputs:
    """Those of the named options that do not have their usual value."""
    return {name: choice[name] for name, x in usual.items() if choice[name] != x}


def _with_extreme_scores(query: torch.Tensor, key: torch.Tensor, regime: str) -> None:
    """The first channel gives every score. Each is a power of two, so that scaling it rounds nothing.

    Each query has one clear winner among the keys that it sees: the first, or from two thirds on, a later one.
    """
    others, first, later = (-4, -2, -1) if regime == "lowest" else (1, 2, 4)
    query.zero_()[..., 0] = largest(query.dtype, 62, 7)
    key[..., 0], key[:, :, 0, 0], key[:, :, 2 * key.shape[2] // 3, 0] = others, first, later
    key[..., 0] *= largest(key.dtype, 62, 6)


def _attention(draw: Draw, regime: str, **choice: Any) -> Inputs:
    keys, sharp = (
        (choice["B"], choice["H"], choice["T"] + choice["more_keys"], choice["D"]),
        6.0 if regime == "sharp" else 1.0,
    )
    query, key = (
        draw.normal(choice["B"], choice["H"] * choice["group"], choice["T"], choice["D"], std=sharp),
        draw.normal(*keys, std=sharp),
    )
    if regime == "repeated-keys":
        key = key[:, :, :1] + 0.02 * key
    elif regime == "all-scores-low":  # A running maximum that starts at 0 underflows.
        query, key = query / 4 + 4, key / 4 - 4
    elif regime == "zero-rows":
        query, key = (with_special_rows(x, regime, 2) for x in (query, key))
    elif regime in _EXTREMES:
        _with_extreme_scores(query, key, regime)
    elif regime == "spare-room":
        key = with_spare_room(key, 2)
    inputs: Inputs = {"query": query, "key": key, "value": _values(draw, regime, *keys, axis=2)}
    if choice["window"]:
        inputs["window_size"] = (choice["T"] // 3, 0 if choice["is_causal"] else 2)
    if choice["group"] > 1:
        inputs["enable_gqa"] = True
    return inputs | _unusual(choice, is_causal=False, scale=None)


def _attention_allows(choice: Choice) -> bool:
    if choice["window"] and choice["regime"] in _EXTREMES:  # A window may hold no winner.
        return False
    # Libraries differ on where a mask lies when there are more keys than queries.
    return not (choice["more_keys"] and (choice["window"] or choice["is_causal"]))


ATTENTION = Space(
    _attention,
    sizes={"T": (70, *_ROWS[1:]), "D": _HEADS, "B": (1, 2, 3), "H": (2, 1, 3)},
    options={
        "is_causal": _OFF_OR_ON,
        "scale": (None, 0.3),
        "window": _OFF_OR_ON,
        "group": (1, 3),
        "more_keys": (0, 59),
    },
    regimes={
        "regime": (*_VALUES, "sharp", "offset", "repeated-keys", "all-scores-low", "lowest", "highest", "spare-room")
    },
    allows=_attention_allows,
    fields=_fields,
)


def _norm(bias: bool, draw: Draw, rows: int, width: int, eps: float, regime: str) -> Inputs:
    x, weight = _values(draw, regime, rows, width), draw.normal(width, mean=1)
    if regime == "zero-weights":
        weight[::2] = 0
    elif regime == "largest":  # The sum of a row's squares just fits.
        x *= largest(draw.dtype, 55, 12)
    return {"x": x, "weight": weight} | ({"bias": draw.normal(width)} if bias else {}) | {"eps": eps}


RMS_NORM, LAYER_NORM = (
    Space(
        functools.partial(_norm, bias),
        sizes={"rows": _ROWS, "width": tuple(n for n in _WIDTHS if n > 2)},
        options={"eps": (1e-6, 0.1)},
        regimes={"regime": (*_VALUES, "offset", "zero-weights", "largest", "spare-room")},
        fields=_fields,
    )
    for bias in _OFF_OR_ON
)


def _swiglu(draw: Draw, rows: int, width: int, regime: str) -> Inputs:
    of_gate, of_up = ("usual", regime) if regime == "huge" else (regime, "usual")
    gate, up = _values(draw, of_gate, rows, width), _values(draw, of_up, rows, width)
    if regime == "saturated":  # exp overflows on either side.
        gate *= 60
    elif regime == "largest":
        gate *= largest(draw.dtype, 120, 10)
    return {"gate": gate, "up": up}


SWIGLU = Space(
    _swiglu,
    sizes={"rows": _ROWS, "width": (*_WIDTHS, 1)},
    regimes={"regime": (*_VALUES, "saturated", "largest", "spare-room")},
    fields=_fields,
)


def _extreme_logits(draw: Draw, target: torch.Tensor, classes: int, regime: str) -> torch.Tensor:
    """Each row has one clear winner. That is its target, but in the first row, so that the losses' sum still fits."""
    low, high, winner = (-4, -2, -1) if regime == "lowest" else (1, 2, 4)
    logits, winners = draw.uniform(len(target), classes, low=low, high=high), target.clone()
    winners[0] = 0
    return logits.scatter_(1, winners[:, None], winner) * largest(draw.dtype, 124, 13)


def _cross_entropy(draw: Draw, rows: int, classes: int, regime: str, **choice: Any) -> Inputs:
    logits, target = _values(draw, regime, rows, classes) * 3, draw.integers(rows, high=classes)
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
    elif regime in _EXTREMES:
        logits = _extreme_logits(draw, target, classes, regime)
    elif regime == "spare-room":
        logits = with_spare_room(logits, 0, 1)
    if regime != "none-ignored":
        target[1 :: 1 if regime == "one-counts" else 4] = choice["ignore_index"]
    return {"input": logits, "target": target} | _unusual(
        choice, ignore_index=-100, reduction="mean", label_smoothing=0.0
    )


_NOT_SMOOTHED = ("masked-classes", "few-classes-left", "lowest", "highest")  # The sum over a row would be infinite.
CROSS_ENTROPY = Space(
    _cross_entropy,
    sizes={"rows": _ROWS, "classes": (*_WIDTHS, 33000)},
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
    fields=_fields,
)


def _rope(
    draw: Draw, B: int, T: int, H: int, D: int, group: int, own_positions: bool, dense: bool, regime: str
) -> Inputs:
    q, k = (_values(draw, regime, B, T, heads, D, axis=1).transpose(1, 2) for heads in (H * group, H))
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
    sizes={"T": (9, *_ROWS[1:10]), "D": _HEADS, "B": (2, 1, 3), "H": (2, 1, 3, 5)},
    options={"group": (1, 3), "own_positions": _OFF_OR_ON, "dense": _OFF_OR_ON},
    regimes={"regime": (*_VALUES, "largest", "spare-room")},
    allows=lambda choice: choice["D"] % 2 == 0,
    fields=_fields,
)


def _matmul(draw: Draw, M: int, K: int, N: int, a_transposed: bool, b_transposed: bool, regime: str) -> Inputs:
    a, b = _values(draw, regime, M, K), draw.normal(K, N, mean=2.0 if regime == "offset" else 0.0, std=0.25)
    if regime == "largest":
        a *= largest(draw.dtype, 118, 9)
    elif regime == "spare-room":
        b = with_spare_room(b, 0, 1)
    return {"a": a.T.contiguous().T if a_transposed else a, "b": b.T.contiguous().T if b_transposed else b}


MATMUL = Space(
    _matmul,
    sizes={"M": (70, *_ROWS[1:]), "K": (*_WIDTHS[:-2], 1), "N": (45, *_ROWS[:0:-1])},
    options={"a_transposed": _OFF_OR_ON, "b_transposed": _OFF_OR_ON},
    regimes={"regime": (*_VALUES, "offset", "largest", "spare-room")},
    fields=_fields,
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
    inputs = {"q": q, "k": k, "v": _values(draw, regime, B, T, H, V, axis=1), "g": g}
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
    return inputs | _unusual(choice, scale=None, output_final_state=False, use_qk_l2norm_in_kernel=False)


def _delta_rule_allows(choice: Choice) -> bool:
    if choice["regime"] == "half-tiles" and choice["T"] <= 64:  # There would be no half tile off a tile's edge.
        return False
    return choice["B"] == 1 or not _is_packed(choice)


GATED_DELTA_RULE = Space(
    _gated_delta_rule,
    sizes={"T": (75, *_ROWS[1:]), "K": (32, 16, 40, 64, 128), "V": (32, 64, 24, 16, 128), "B": (1, 2), "H": (2, 1, 3)},
    options={
        **dict.fromkeys(("initial_state", "output_final_state", "use_qk_l2norm_in_kernel"), (True, False)),
        **{"cu_seqlens": _OFF_OR_ON, "scale": (None, 0.5)},
    },
    regimes={"regime": (*_VALUES, *_DECAYS, "largest", "spare-room", "half-tiles")},
    calls=tuple(CALLS),
    allows=_delta_rule_allows,
    fields=_fields,
)
