"""The generated cases of `kda_chunk` and `kda_recurrent`. An option has the name of its argument."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...declare import Draw, Inputs, Space
from ...declare.case import Choice
from ...declare.space import CALLS
from ..naming import FP32
from ..regimes import bounds, extreme, with_special_rows
from .replay import V_FIRST

_ON, _OFF = (True, False), (False, True)
_FLAGS = {
    "output_final_state": _ON,
    "use_qk_l2norm_in_kernel": _ON,
    "use_gate_in_kernel": _ON,
    "use_beta_sigmoid_in_kernel": _ON,
    "allow_neg_eigval": _OFF,
    "state_v_first": _OFF,
    "safe_gate": _OFF,
    "lower_bound": (None, -5.0),
    "scale": (None, 0.5),
}
_TENSORS = {"initial_state": _ON, "A_log": _ON, "dt_bias": _ON, "cu_seqlens": _OFF}  # whether each is given
_LOG_DECAYS = {"repeated-keys": (-0.03, -0.01), "slow-decay": (-2e-3, -1e-4), "fast-decay": (-4.99, -4.0)}
_REGIMES = (
    *("usual", *_LOG_DECAYS, "no-decay", "saturated-gate", "beta-at-its-bounds"),
    *("zero-rows", "tiny-rows", "outliers", "huge", "small", "nan-past-the-end"),
)
_WIDTHS = (16, 24, 60, 1, 15, 17, 32, 33, 63, 64, 65, 127, 128, 129, 256)


def _gate(draw: Draw, c: Choice, shape: tuple[int, ...]) -> Inputs:
    """The raw gate is worked back from the regime's log decay, so that each regime goes with each form of gate."""
    regime, bound, (HV, K) = c["regime"], c["lower_bound"], shape[2:]
    if regime in _LOG_DECAYS:
        decay = draw.uniform(*shape, low=_LOG_DECAYS[regime][0], high=_LOG_DECAYS[regime][1], dtype=FP32)
    else:
        decay = -F.softplus(draw.normal(*shape, mean=-2.5, std=1.5, dtype=FP32)).clamp(max=4.9)
    if not c["use_gate_in_kernel"]:
        if regime == "saturated-gate":
            decay[:, 1::4, :, ::3] = -5 if c["safe_gate"] else -100
        return {"g": 0 * decay if regime == "no-decay" else decay}
    A_log, dt_bias = draw.uniform(HV, low=-0.5, high=2, dtype=FP32), draw.uniform(HV * K, low=-3, high=1, dtype=FP32)
    rate = A_log.exp()[:, None] if c["A_log"] else 1
    raw = (decay / bound).logit(1e-6) / rate if bound else (-decay / rate).expm1().log()
    raw = raw - dt_bias.view(HV, K) * c["dt_bias"]
    if regime == "saturated-gate":
        raw[:, 1::4, :, ::3] = 100
    given = {name: x for name, x in (("A_log", A_log), ("dt_bias", dt_bias)) if c[name]}
    return {"g": (torch.full_like(raw, -1e4) if regime == "no-decay" else raw).to(draw.dtype), **given}


def _beta(draw: Draw, c: Choice, shape: tuple[int, ...]) -> Tensor:
    top = 0.5 if c["allow_neg_eigval"] and c["regime"] == "repeated-keys" else 1
    low = 0.95 * top if c["regime"] == "repeated-keys" else 0.0
    beta = draw.uniform(*shape, low=low, high=0.998 * top, dtype=FP32)
    if c["regime"] == "beta-at-its-bounds":
        beta[:, ::3], beta[:, 1::3] = 0, 1
    return (beta.logit().clamp(-100, 100) if c["use_beta_sigmoid_in_kernel"] else beta).to(draw.dtype)


def _inputs(draw: Draw, **c: Any) -> Inputs:
    B, T, H, K, V, regime = (c[name] for name in ("B", "T", "H", "K", "V", "regime"))
    HV, size = H * c["group"], extreme(regime, draw.dtype)
    unread = 3 if regime == "nan-past-the-end" else 0
    q, k, v = draw.normal(B, T + unread, H, K), draw.normal(B, T + unread, H, K), draw.normal(B, T + unread, HV, V)
    if regime == "repeated-keys":
        k = draw.normal(B, 1, H, K) + 0.02 * k
    if not c["use_qk_l2norm_in_kernel"]:
        q, k = (F.normalize(x.float(), dim=-1).to(x.dtype) for x in (q, k))
    q, k = (with_special_rows(x, regime, 1) if regime != "outliers" else x for x in (q, k))
    inputs: Inputs = {"q": q, "k": k, "v": with_special_rows(v, regime, 1) * size}
    inputs |= _gate(draw, c, (B, T + unread, HV, K)) | {"beta": _beta(draw, c, (B, T + unread, HV))}
    for name in ("q", "k", "v", "g", "beta"):
        inputs[name][:, T:] = math.nan
    if c["cu_seqlens"]:
        inputs["cu_seqlens"] = bounds(T, c["sequences"]).to(torch.int32 if c["sequences"] % 2 else torch.int64)
    if c["initial_state"]:
        shape = (c["sequences"] if c["cu_seqlens"] else B, HV, *((V, K) if c["state_v_first"] else (K, V)))
        inputs["initial_state"] = draw.normal(*shape, std=0.5 * size, dtype=FP32)
    return inputs | {name: c[name] for name in _FLAGS if c[name]}


def _allows(most_work: int, c: Choice) -> bool:
    fused, bounded = c["use_gate_in_kernel"], c["lower_bound"] is not None
    gate_fits = (
        (c["A_log"] or bounded) and (bounded or not c["safe_gate"])
        if fused
        else not bounded and c["A_log"] and c["dt_bias"]
    )
    pack_fits = c["B"] == 1 if c["cu_seqlens"] else c["sequences"] == 3 and c["regime"] != "nan-past-the-end"
    states = (c["sequences"] if c["cu_seqlens"] else c["B"]) * c["H"] * c["group"]
    work = (c["B"] * c["T"] * c["H"] * c["group"] + 4 * states) * max(64, c["K"]) * max(64, c["V"])
    beta_fits = c["use_beta_sigmoid_in_kernel"] or not c["allow_neg_eigval"]
    is_many = c["sequences"] > 70 and c["H"] * c["group"] == 1 and max(c["K"], c["V"]) <= 16
    return bool(gate_fits and pack_fits and beta_fits and (work <= most_work or is_many))


def _space(lengths: tuple[int, ...], most_work: int) -> Space:
    """`most_work` keeps a case within what the interpreter does in a few seconds."""
    sizes = {
        "T": lengths,
        "K": _WIDTHS,
        "V": (16, 40, *_WIDTHS[1:]),
        "H": (2, 1, 3),
        "group": (1, 2, 3),
        "B": (1, 2, 3),
    }
    return Space(
        _inputs,
        sizes=sizes | {"sequences": (3, 2, 9, 1, 70, 1100)},
        options=_FLAGS | _TENSORS,
        regimes={"regime": _REGIMES},
        calls=[name for name in CALLS if name != "configs"],  # Listed cases have that, at the sizes that matter.
        every_size=False,
        allows=functools.partial(_allows, most_work),
        fields=lambda c: {"axes": V_FIRST if c["state_v_first"] else {}},
    )


CHUNK = _space((40, 1, 17, 2, 15, 16, 33, 63, 64, 65, 127, 128, 129, 200), 2**22)
RECURRENT = _space((9, 1, 3, 2, 16, 17, 33), 2**20)
