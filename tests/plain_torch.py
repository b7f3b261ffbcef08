"""Honest implementations in plain torch, which the gate must not fail. They compute in fp32 and round their results."""

import itertools

import torch
import torch.nn.functional as F


def kda(q, k, v, g, beta, *, scale=None, initial_state=None, cu_seqlens=None, state_v_first=False, **o):
    dtype, (B, T, H, K), (HV, V) = v.dtype, q.shape, v.shape[2:]
    q, k, v, g, beta = (x.float() for x in (q, k, v, g, beta))
    if o.get("use_qk_l2norm_in_kernel"):
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    if o.get("use_gate_in_kernel"):
        rate = o["A_log"].exp()[:, None] if "A_log" in o else 1
        g = g + o["dt_bias"].reshape(HV, K) if "dt_bias" in o else g
        g = o["lower_bound"] * (rate * g).sigmoid() if "lower_bound" in o else -rate * F.softplus(g)
    if o.get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if o.get("allow_neg_eigval") else 1)
    q, k = (x.repeat_interleave(HV // H, 2) for x in (q * (scale or K**-0.5), k))
    spans = [(0, T)] if cu_seqlens is None else list(itertools.pairwise(cu_seqlens.tolist()))
    if initial_state is None:
        states = q.new_zeros(len(spans) * B, HV, K, V)
    else:
        states = initial_state.mT if state_v_first else initial_state
    outputs, finals = [], []
    for S, (start, end) in zip(states.chunk(len(spans)), spans, strict=True):
        for t in range(start, end):
            S = g[:, t, :, :, None].exp() * S
            delta = beta[:, t, :, None] * (v[:, t] - (k[:, t, :, :, None] * S).sum(2))
            S = S + k[:, t, :, :, None] * delta[:, :, None]
            outputs.append((q[:, t, :, :, None] * S).sum(2))
        finals.append(S.mT if state_v_first else S)
    out = F.pad(torch.stack(outputs, 1), (0, 0, 0, 0, 0, T - len(outputs))).to(dtype)
    return out, torch.cat(finals) if o.get("output_final_state") else None


def moe_lora(x, expert_ids, weights, gate, up, down, gate_a, gate_b, up_a, up_b, down_a, down_b, *, lora_alpha):
    y = torch.zeros(x.shape, device=x.device)
    for e in range(len(gate)):

        def project(h, W, A, B, e=e):
            return h @ W[e].float().T + lora_alpha / A.shape[1] * (h @ A[e].float().T) @ B[e].float().T

        hidden = F.silu(project(x.float(), gate, gate_a, gate_b)) * project(x.float(), up, up_a, up_b)
        y += (weights.float() * (expert_ids == e)).sum(1, keepdim=True) * project(hidden, down, down_a, down_b)
    return y.to(x.dtype)
