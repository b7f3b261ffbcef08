"""Replaying a KDA dump: its arguments, and how it is cut."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from torch_impl.kda.sequences import check_bounds
from torch_impl.kda.validate import validate

from ...declare import Findings, Inputs, Op, Replay
from ...dumps.entries import Entries
from ..kda_analysis import investigate
from .pools import observed

_FLAGS = (
    "use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel",
    "allow_neg_eigval", "safe_gate", "state_v_first", "output_final_state",
)  # fmt: skip
STATES = ("initial_state", "final_state")
V_FIRST = dict.fromkeys(STATES, ("sequence", "head", "value", "key"))


_TOKENS = ("q", "k", "v", "g", "beta")
_ALIASES = {
    "q": ("query", "query_states"),
    "k": ("key", "key_states"),
    "v": ("value", "value_states"),
    "g": ("gate", "gk", "log_decay"),
    "initial_state": ("h0", "s0", "state0", "init_state", "state_in"),
    "final_state": ("ht", "last_state", "state_out", "last_recurrent_state"),
    "cu_seqlens": ("cu_seq_lens", "cu_seqlens_q"),
    "scale": ("softmax_scale", "sm_scale"),
}


def _lay_out(entries: Entries) -> None:
    """Have every tensor read as [B, T, H, ...]."""
    if entries.tensor("q").ndim == 3 and entries.tensor("beta").ndim == 2:
        entries.reshape((*_TOKENS, "o"), lambda x: x[None], "q has no batch axis, so the tokens were given one")
        entries.reshape(STATES, lambda x: x[None] if x.ndim == 3 else x, entries.notes[-1])
    if entries.scalars(["head_first"], bool).get("head_first"):
        note = "the tokens were read with heads first, as [B,H,T,...]"
        entries.reshape((*_TOKENS, "o"), lambda x: x.transpose(1, 2).contiguous() if x.ndim > 2 else x, note)


def _decay(entries: Entries, x: Inputs) -> Inputs:
    """One decay for each head, as in the gated delta rule, is the same decay for each of its channels."""
    g, K = x["g"], x["q"].shape[-1] if x["q"].ndim else 1
    if K == 1 or g.shape[:3] != x["v"].shape[:3] or g.shape[3:] not in ((), (1,)) or g.ndim < 3:
        return {}
    entries.note("g has one decay for each head, which was given to each of its channels")
    spread = {"g": g.reshape(*g.shape[:3], 1).expand(-1, -1, -1, K).contiguous()}
    if "dt_bias" in x and x["dt_bias"].numel() == g.shape[2]:
        spread["dt_bias"] = x["dt_bias"].flatten().repeat_interleave(K)
    entries.widened |= set(spread)
    return spread


def _pool(entries: Entries) -> Inputs:
    names = ("initial_state", "ssm_state_indices", "num_accepted_tokens")
    return {name: entries.tensor(name) for name in names if name in entries} | {"inplace_final_state": True}


def _arguments(chunked: bool, pooled: bool, op: Op, entries: Entries) -> tuple[Op, Inputs]:
    dtype = entries.working_dtype("q")
    _lay_out(entries)
    x: Inputs = {name: entries.tensor(name, dtype if name in "qkv" else None) for name in _TOKENS}
    x |= {name: entries.tensor(name) for name in ("A_log", "dt_bias", "cu_seqlens") if name in entries}
    if "has_initial_state" in entries:
        x["has_initial_state"] = entries.tensor("has_initial_state") != 0
    x |= entries.scalars(_FLAGS, bool) | entries.scalars(("scale", "lower_bound"), float)
    x |= _decay(entries, x)
    if not (pooled or x.get("output_final_state")) and ("final_state" in entries or "dfinal_state" in entries):
        x["output_final_state"] = True
        entries.note("output_final_state was set, since the dump has a final state or its cotangent")
    if pooled:
        x |= _pool(entries) | {"output_final_state": None}
    elif "ssm_state_indices" in entries:
        raise ValueError("it has ssm_state_indices, so its state is a pool: add --op kda_decode, or --op kda_prefill")
    elif "initial_state" in entries:
        x["initial_state"] = entries.tensor("initial_state", torch.float32)
    if entries.scalars(["transpose_state_layout"], bool).get("transpose_state_layout"):
        x["state_v_first"] = True
    if ("A_log" in x or "dt_bias" in x) and "use_gate_in_kernel" not in x:
        raise ValueError(
            "it has A_log or dt_bias, but does not say if g is raw: add --set use_gate_in_kernel=true, or false"
        )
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


def _with_zeroed_states(x: Inputs) -> Inputs:
    """Return the same call without `has_initial_state`."""
    plain = {name: value for name, value in x.items() if name != "has_initial_state"}
    if "has_initial_state" in x and "initial_state" in x:
        plain["initial_state"] = x["initial_state"].where(x["has_initial_state"][:, None, None, None], 0)
    return plain


def replay(chunked: bool, pooled: bool = False) -> Replay:
    def findings(x: Inputs, evidence: bool) -> Findings:
        return investigate(_with_zeroed_states(x), evidence, chunked) if x["beta"].ndim == 3 else Findings()

    plain = Replay(
        arguments=functools.partial(_arguments, chunked, pooled),
        case=functools.partial(_case, STATES, "sequence"),
        reads=_reads,
        investigate=findings,
        shrinks=("batch", "head", "token", "value"),
        along=_along,
        mend=_mend,
        aliases=_ALIASES,
        layouts=("head_first", "state_v_first"),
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
