"""The backward of `chunk_kda`. The forward saves its inputs only; everything else is computed again here."""

import torch
from torch import Tensor

from ..launch import ceil_div, dot_precision, strided, tile_for
from . import hopper
from .grad_gate import grad_gate_kernel
from .grad_inputs import grad_inputs_kernel
from .grad_keys import grad_keys_kernel
from .grad_values import grad_values_kernel
from .prepare import FOR_BACKWARD, prepare
from .problem import Problem
from .scan import scan_back, scan_states
from .sequences import Chunks, plan_chunks
from .tilings import tiling


def _grad_gate(p: Problem, chunks: Chunks, dG: Tensor) -> tuple[Tensor, Tensor]:
    (_, T, _, HV, K, _), C = p.sizes, chunks.size
    dg, gate_sums = p.new_like(p.g), p.new_gate_sums(chunks)
    grad_gate_kernel[(chunks.slots * HV,)](
        *p.gate_arguments, dG, dg, gate_sums, chunks.table, chunks.sequences, T, HV,
        K=K, C=C, ALL_K=tile_for(K), BT=min(C, 1024 // tile_for(K)), GATE=p.gate, num_warps=1,
    )  # fmt: skip
    return dg, gate_sums


def _grad_inputs(p: Problem, chunks: Chunks, dq_heads: Tensor, dk_heads: Tensor, dbeta_parts: Tensor) -> list[Tensor]:
    _, T, H, HV, K, _ = p.sizes
    dq, dk, dbeta = p.new_like(p.q), p.new_like(p.k), p.new_like(p.beta)
    grad_inputs_kernel[(chunks.slots * H,)](
        strided(p.q), strided(p.k), strided(p.beta), dq_heads, dk_heads, dbeta_parts, dq, dk, dbeta, chunks.table,
        p.scale, chunks.sequences, T, H, GROUP=HV // H, K=K, C=chunks.size, ALL_K=tile_for(K),
        PARTS=dbeta_parts.shape[3], L2NORM=p.l2norm, BETA_MAX=p.beta_max, num_warps=8,
    )  # fmt: skip
    return [dq, dk, dbeta]


def backward(p: Problem, do: Tensor, d_final: Tensor) -> list[Tensor]:
    """Gradients of q, k, v, g, beta, A_log, dt_bias and the initial state; no elements for an absent input."""
    B, T, H, HV, K, V = p.sizes
    chunks = plan_chunks(B, T, p.chunk_size, p.cu_seqlens)
    values, keys, fused = tiling(p).grad_values, tiling(p).grad_keys, hopper.suits(p)
    C, BK, single = chunks.size, tile_for(K, keys.keys), torch.float32
    slices = 0 if fused else ceil_div(K, BK)
    where = (chunks.table, chunks.sequences, T, HV)
    shared = {"V": V, "C": C, "PARTS": slices + 1, "PRECISION": dot_precision(p.q.dtype)}

    x = prepare(p, chunks, FOR_BACKWARD)
    states, D = scan_states(p, chunks, x)
    d_states, dD, d_initial = scan_back(p, chunks, x, do, d_final)
    scalars, decays, Akk, inverse = x.scalars, (x.decay, x.gates, x.halvings), x.Akk, x.inverse
    del x  # Each buffer is dropped after its last reader, which sets the peak memory.

    dR, dv, dAqk, dAkk = p.scratch(chunks, V), p.new_like(p.v), p.scratch(chunks, C), p.scratch(chunks, C)
    dbeta_parts = p.scratch(chunks, slices + 1, single)
    grad_values_kernel[(chunks.slots * HV,)](
        strided(p.v), strided(do), scalars, Akk, inverse, D, dD, dR, dv, dAqk, dAkk, dbeta_parts, *where,
        **shared, BV=tile_for(V, values.values), **values.options,
    )  # fmt: skip
    blocks = (states, d_states, D, dR, dAqk, dAkk)
    del Akk, inverse, dD, states, d_states, D, dR, dAqk, dAkk

    if fused:
        dq, dk, dg, dbeta, gate_sums = hopper.grad_keys(
            p, chunks, do, d_final, [*blocks, scalars, decays[0], dbeta_parts]
        )
    else:
        dq_heads, dk_heads, dG = (p.scratch(chunks, K, single) for _ in range(3))
        grad_keys_kernel[(chunks.slots * HV * slices,)](
            strided(p.q), strided(p.k), strided(do), p.state_view(p.initial_state), p.state_view(d_final),
            scalars, *decays, *blocks, dq_heads, dk_heads, dG, dbeta_parts, *where,
            GROUP=HV // H, K=K, BK=BK, BV=tile_for(V, keys.values), **shared, **keys.options,
        )  # fmt: skip
        del decays, blocks
        dg, gate_sums = _grad_gate(p, chunks, dG)
        del dG
        dq, dk, dbeta = _grad_inputs(p, chunks, dq_heads, dk_heads, dbeta_parts)

    totals = gate_sums.sum(0)
    dA_log = p.q.new_empty(0) if p.A_log is None else totals[:, 0].sum(1).to(p.A_log.dtype)
    ddt_bias = p.q.new_empty(0) if p.dt_bias is None else p.dt_bias.new_empty(HV * K).copy_(totals[:, 1].flatten())
    return [dq, dk, dv, dg, dbeta, dA_log, ddt_bias, d_initial]
