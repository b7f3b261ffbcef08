"""KDA in plain torch, which the gate must not fail. It computes in fp32 and rounds its results.

It works piece by piece only so that the largest cases fit in memory.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .pools import writes

_CHUNK, _BATCH_ROWS = 32, 32
Step = Callable[..., tuple[Tensor, Tensor]]  # (S, q, k, v, g, beta), each [B, HV, tokens, ...]: o and the new S


def _token_by_token(S: Tensor, *tokens: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for q, k, v, g, beta in zip(*(x.unbind(2) for x in tokens), strict=True):
        S = g.exp()[..., None] * S
        S = S + k[..., None] * (beta * (v - (k[..., None] * S).sum(2)))[:, :, None]
        outputs.append((q[..., None] * S).sum(2))
    return torch.stack(outputs, 2), S


def _all_at_once(S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    G, n = g.cumsum(2), g.shape[2]
    later = torch.ones(n, n, dtype=torch.bool, device=g.device).tril(-1)[..., None]
    decayed = torch.where(later, G[:, :, :, None] - G[:, :, None], 0).exp() * k[:, :, None]
    Aqk, Akk = ((x[:, :, :, None] * decayed).sum(-1) for x in (q, beta * k))
    D = torch.linalg.solve_triangular(Akk.tril(-1), beta * (v - (k * G.exp()) @ S), upper=False, unitriangular=True)
    return (q * G.exp()) @ S + Aqk.tril() @ D, G[:, :, -1, :, None].exp() * S + decayed[:, :, -1].mT @ D


def _activated(step: Step, o: dict[str, Any], S: Tensor, *raw: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, g, beta = (x.float() for x in raw)
    if o.get("use_qk_l2norm_in_kernel"):
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    if o.get("use_gate_in_kernel"):
        rate = o["A_log"].clamp(max=80).exp()[:, None] if "A_log" in o else 1
        g = g + o["dt_bias"].reshape(g.shape[2:]) if "dt_bias" in o else g
        g = o["lower_bound"] * (rate * g).sigmoid() if "lower_bound" in o else -rate * F.softplus(g)
    if o.get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if o.get("allow_neg_eigval") else 1)
    q = q * o.get("scale", q.shape[3] ** -0.5)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    out, S = step(S, *(x.transpose(1, 2) for x in (q, k, v, g, beta.reshape(*g.shape[:3], -1))))
    return out.transpose(1, 2).to(raw[0 if step is _all_at_once else 2].dtype), S


def _kda(step: Step, *tokens: Tensor, **o: Any) -> tuple[Tensor, Tensor | None]:
    (B, T, HV, V), K = tokens[2].shape, tokens[0].shape[3]
    if "cu_seqlens" in o:
        lengths = o["cu_seqlens"].diff().tolist()
        pieces = [x.split([*lengths, T - sum(lengths)], 1)[:-1] for x in tokens]
    else:
        pieces = [x.split(_BATCH_ROWS) for x in tokens]
    rows = [len(x) for x in pieces[0]]
    if "initial_state" in o:
        initial = o["initial_state"].mT if o.get("state_v_first") else o["initial_state"]
        if "has_initial_state" in o:
            initial = initial.where(o["has_initial_state"][:, None, None, None], 0)
        states = initial.split(rows)
    else:
        states = [torch.zeros(1, HV, K, V, device=tokens[0].device).expand(n, -1, -1, -1) for n in rows]
    outputs, finals = [], []
    for S, *piece in zip(states, *pieces, strict=True):
        parts = [piece[2][:, :0].to(tokens[0 if step is _all_at_once else 2].dtype)]
        for chunk in zip(*(x.split(_CHUNK, 1) for x in piece), strict=True):
            if chunk[0].shape[1] == 0:  # An empty sequence is split into one empty chunk.
                break
            part, S = checkpoint(_activated, step, o, S, *chunk, use_reentrant=False, preserve_rng_state=False)
            parts.append(part)
        outputs.append(torch.cat(parts, 1))
        finals.append(S.mT if o.get("state_v_first") else S)
    out = torch.cat(outputs, 1 if "cu_seqlens" in o else 0)
    out = out if out.shape[:2] == (B, T) else F.pad(out, (0, 0, 0, 0, 0, T - out.shape[1]))
    return out, torch.cat(finals) if o.get("output_final_state") else None


kda_recurrent = functools.partial(_kda, _token_by_token)
kda_chunk = functools.partial(_kda, _all_at_once)


def in_pool(kda: Callable[..., Any], *tokens: Tensor, **x: Any) -> tuple[Tensor, Tensor]:
    """One sequence at a time, and with a slot for each token, one token at a time."""
    pool, (B, T), per_token = x["initial_state"], tokens[0].shape[:2], x.get("ssm_state_indices", tokens[0]).ndim == 2
    bounds = x["cu_seqlens"].tolist() if "cu_seqlens" in x else [n * T for n in range(B + 1)]
    options = {name: value for name, value in x.items() if name not in ("cu_seqlens", "has_initial_state")}
    options["output_final_state"] = True
    packed = [y.flatten(0, 1)[None] for y in tokens]
    o = torch.zeros_like(packed[2], dtype=tokens[0 if kda is kda_chunk else 2].dtype)
    for n, source, slots in writes(x | {"q": tokens[0]}):
        S, ends = pool[source, None].float(), range(bounds[n], bounds[n + 1] + 1) if per_token else bounds[n : n + 2]
        if "has_initial_state" in x and not x["has_initial_state"][n]:
            S = torch.zeros_like(S)
        for i, (start, end) in enumerate(itertools.pairwise(ends)):
            o[:, start:end], S = kda(*(y[:, start:end] for y in packed), **options | {"initial_state": S})
            if i < len(slots) and 0 <= slots[i] < len(pool):
                pool[slots[i]] = S[0]
    o = o.view(tokens[2].shape)
    return x["out"].copy_(o) if "out" in x else o, pool
