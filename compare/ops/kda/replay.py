"""Replaying a KDA dump: its arguments, and how it is cut."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from torch_impl.kda.sequences import check_bounds
from torch_impl.kda.validate import validate

from ...dumps.entries import Entries
from ...op import Findings, Inputs, Op, Replay
from .analysis import investigate
from .pools import observed

_FLAGS = (
    "use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel",
    "allow_neg_eigval", "safe_gate", "state_v_first", "output_final_state",
)  # fmt: skip
STATES = ("initial_state", "final_state")
V_FIRST = dict.fromkeys(STATES, ("sequence", "head", "value", "key"))


def _pool(entries: Entries) -> Inputs:
    names = ("initial_state", "ssm_state_indices", "num_accepted_tokens")
    return {name: entries.tensor(name) for name in names if name in entries} | {"inplace_final_state": True}


def _arguments(chunked: bool, pooled: bool, op: Op, entries: Entries) -> tuple[Op, Inputs]:
    dtype = entries.working_dtype("q")
    x: Inputs = {name: entries.tensor(name, dtype if name in "qkv" else None) for name in ("q", "k", "v", "g", "beta")}
    x |= {name: entries.tensor(name) for name in ("A_log", "dt_bias", "cu_seqlens") if name in entries}
    x |= entries.scalars(_FLAGS, bool) | entries.scalars(("scale", "lower_bound"), float)
    if pooled:
        x |= _pool(entries) | {"output_final_state": None}
    elif "ssm_state_indices" in entries:
        raise ValueError("it has ssm_state_indices, so its state is a pool: add --op kda_decode, or --op kda_prefill")
    elif "initial_state" in entries:
        x["initial_state"] = entries.tensor("initial_state", torch.float32)
    if entries.scalars(["transpose_state_layout"], bool).get("transpose_state_layout"):
        x["state_v_first"] = True
    if "A_log" in x and "use_gate_in_kernel" not in x:
        raise ValueError("it has A_log, but does not say if g is raw: add --set use_gate_in_kernel=true, or false")
    p = validate(chunked, **x)
    if p.cu_seqlens is not None:
        check_bounds(p.cu_seqlens, p.q.shape[1])
    if p.q.numel() == 0:
        raise ValueError(f"q: expected at least one token, got shape {list(p.q.shape)}")
    x |= {"A_log": p.A_log, "dt_bias": p.dt_bias}  # flat, and only if they count
    return op, {name: value for name, value in x.items() if value is not None}


def _reads(x: Inputs) -> dict[str, Tensor]:
    if "cu_seqlens" not in x:
        return {}
    inside = (torch.arange(x["q"].shape[1], device=x["q"].device) < x["cu_seqlens"][-1])[None, :, None]
    return dict.fromkeys(("q", "k", "v", "g"), inside[..., None]) | {"beta": inside}


def _along(x: Inputs, axis: str, part: slice) -> dict[str, slice]:
    if axis == "batch":
        return {"batch": part, "sequence": part}
    if axis != "head":
        return {axis: part}
    # A key head takes its value heads along.
    group, K = x["v"].shape[2] // x["q"].shape[2], x["q"].shape[3]
    values = slice(part.start * group, part.stop * group)
    return {"head": values, "q.head": part, "k.head": part, "head*key": slice(values.start * K, values.stop * K)}


def _mend(before: Inputs, x: Inputs, axis: str, part: slice) -> tuple[Inputs, bool]:
    if axis == "token" and "cu_seqlens" in x:
        x = x | {"cu_seqlens": (x["cu_seqlens"] - part.start).clamp(0, part.stop - part.start)}
    return x, axis != "token" or part.start == 0


def _case(states: tuple[str, ...], first: str, x: Inputs) -> dict[str, Any]:
    axes = dict.fromkeys(states, (first, "head", "value", "key")) if x.get("state_v_first") else {}
    axes |= {"beta": ("batch", "token", "head", "value")} if x["beta"].ndim == 4 else {}
    return {"axes": axes} | ({"output_dtypes": {"pool": x["initial_state"].dtype}} if "pool" in states else {})


def replay(chunked: bool, pooled: bool = False) -> Replay:
    def findings(x: Inputs, evidence: bool) -> Findings:
        return investigate(x, evidence, chunked) if x["beta"].ndim == 3 else Findings()

    plain = Replay(
        arguments=functools.partial(_arguments, chunked, pooled),
        case=functools.partial(_case, STATES, "sequence"),
        reads=_reads,
        investigate=findings,
        shrinks=("batch", "head", "token", "value"),
        along=_along,
        mend=_mend,
    )
    if not pooled:
        return plain
    return dataclasses.replace(
        plain,
        needs=("ssm_state_indices",),
        case=functools.partial(_case, ("initial_state", "pool"), "slot"),
        investigate=lambda x, evidence: Findings(),
        adapt=observed,
        shrinks=("head", "value"),
    )
