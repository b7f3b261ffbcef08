"""The generated cases of `kda_decode` and `kda_prefill`: those of the plain functions, on a pool of states."""

import dataclasses
from typing import Any

import torch

from ...declare import Draw, Inputs, Space
from ...declare.case import Choice
from ...declare.space import DTYPES
from ..naming import FP32
from ..regimes import extreme

_STATELESS = {"initial_state": False, "output_final_state": False}
_REGIMES = ("usual", "slow-decay", "huge", "nan-past-the-end")  # The others do not touch what a pool changes.
V_FIRST = dict.fromkeys(("initial_state", "pool"), ("slot", "head", "value", "key"))


def _pool(draw: Draw, c: Choice, x: Inputs) -> Inputs:
    lengths = x["cu_seqlens"].diff().tolist() if c["cu_seqlens"] else [c["T"]] * c["B"]
    N, each = len(lengths), max(lengths) if c["slots"] == "per-token" else 1
    size, (HV, V) = N if c["slots"] == "none" else N * each + 2, x["v"].shape[2:]
    shape, std = (V, c["K"]) if c["state_v_first"] else (c["K"], V), 0.5 * extreme(c["regime"], draw.dtype)
    pool = draw.normal(size, HV, *shape, std=std, dtype=DTYPES[c["pool"]])
    found: Inputs = {"initial_state": pool, "inplace_final_state": True}
    if c["slots"] != "none":
        slots = (
            draw.uniform(size, dtype=FP32).argsort()[: N * each].view(N, each).to(torch.int32 if N % 2 else torch.int64)
        )
        if c["padding"] != "none":
            slots[1::2] = -1 if c["padding"] == "negative" else size
        found["ssm_state_indices"] = slots if c["slots"] == "per-token" else slots[:, 0].clone()
    if c["slots"] == "per-token":
        found["num_accepted_tokens"] = draw.integers(N, low=1, high=each + 1, dtype=torch.int32)
    return found | ({"out": draw.normal(*x["v"].shape)} if c["out"] else {})


def on_a_pool(plain: Space, *slots: str) -> Space:
    """`slots` are the forms of `ssm_state_indices` that the function takes."""

    def inputs(draw: Draw, **c: Any) -> Inputs:
        return (x := plain.draw(draw, **c, **_STATELESS)) | _pool(draw, c, x)

    def allows(c: Choice) -> bool:
        drafts_fit = c["slots"] != "per-token" or c["T"] <= 9  # Each token has a state of its own.
        return plain.allows(c | _STATELESS) and drafts_fit and (c["slots"] != "none" or c["padding"] == "none")

    own = {"slots": (*slots, "none"), "pool": ("fp32", "bf16"), "out": (False, True)}
    return dataclasses.replace(
        plain,
        draw=inputs,
        sizes={**plain.sizes, "sequences": (3, 2, 9, 1, 70)},
        options={name: values for name, values in plain.options.items() if name not in _STATELESS} | own,
        regimes={"regime": _REGIMES, "padding": ("none", "negative", "past-the-pool")},
        calls=("once", "twice", "strided"),
        allows=allows,
        fields=lambda c: {"axes": V_FIRST if c["state_v_first"] else {}, "output_dtypes": {"pool": DTYPES[c["pool"]]}},
    )
