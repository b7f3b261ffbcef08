"""The backward of `chunk_kda`. The forward saves its inputs only; everything else is computed again here."""

import torch

from ..buffers import Array
from ..launch import ceil_div, strided, tile_for
from . import hopper
from .grad_gate import gate_totals_kernel, grad_gate_kernel
from .grad_inputs import grad_inputs_kernel
from .grad_keys import grad_keys_kernel
from .grad_values import grad_values_kernel
from .padding import token_output
from .prepare import FOR_BACKWARD, prepare
from .problem import Problem
from .scaled import shares_kernel
from .scan import Walk, scan_both_ways, scan_map_back
from .sequences import Chunks
from .tilings import tiling


def _grad_gate(p: Problem, chunks: Chunks, dG: Array) -> tuple[Array, Array]:
    (_, T, _, HV, K, _), C = p.sizes, chunks.size
    dg, gate_sums = token_output(p.g, chunks), p.new_gate_sums(chunks)
    p.plan.launch(
        grad_gate_kernel, chunks.slots * HV,
        *p.gate_arguments, dG, dg, gate_sums, chunks.table, chunks.sequences, T, HV,
        K=K, C=C, ALL_K=tile_for(K), BT=min(C, 1024 // tile_for(K)), GATE=p.gate, num_warps=1,
    )  # fmt: skip
    return dg, gate_sums


def _grad_parameters(p: Problem, gate_sums: Array) -> list[Array]:
    (chunks, HV, _, K), given = gate_sums.shape, (p.A_log, p.dt_bias)
    found = [None if x is None else x.new_empty(x.shape) for x in given]
    if any(found):
        sizes = {"K": K, "ALL_K": tile_for(K), "ROWS": 4096 // tile_for(K)}
        p.plan.launch(gate_totals_kernel, HV, gate_sums, *found, chunks, HV, **sizes, num_warps=8)
    return [x or p.q.new_empty((0,)) for x in found]


def _grad_inputs(p: Problem, chunks: Chunks, dq_heads: Array, dk_heads: Array, dbeta_parts: Array) -> list[Array]:
    _, T, H, HV, K, _ = p.sizes
    dq, dk, dbeta = (token_output(x, chunks) for x in (p.q, p.k, p.beta))
    p.plan.launch(
        grad_inputs_kernel, chunks.slots * H,
        strided(p.q), strided(p.k), strided(p.beta), dq_heads, dk_heads, dbeta_parts, dq, dk, dbeta, chunks.table,
        p.scale, chunks.sequences, T, H, GROUP=HV // H, K=K, C=chunks.size, ALL_K=tile_for(K),
        PARTS=dbeta_parts.shape[3], L2NORM=p.l2norm, BETA_MAX=p.beta_max, num_warps=8,
    )  # fmt: skip
    return [dq, dk, dbeta]


def _shares(p: Problem, ahead: Walk, back: Walk) -> Array | None:
    if not p.scaled:
        return None
    chunks, HV, V, _ = ahead.states.shape
    shares = p.q.new_empty((chunks, HV, 4, V + 2), dtype=torch.float32)
    p.plan.launch(shares_kernel, chunks * HV, ahead.units, back.units, shares, V=V, ALL_V=tile_for(V), num_warps=1)
    return shares


def backward(p: Problem, do: Array, d_final: Array | None, sent: Array | None = None) -> list[Array]:
    """Gradients of q, k, v, g, beta, A_log, dt_bias and the initial state; no elements for an absent input.

    With `sent`, the result of `scan_map_back` goes there, and the plan pauses before it reads `d_final`.
    """
    (_, T, H, HV, K, V), chunks = p.sizes, p.chunks()
    values, keys, fused = tiling(p).grad_values, tiling(p).grad_keys, p.cuda_chunks
    C, BK, single = chunks.size, tile_for(K, keys.keys), torch.float32
    slices = 0 if fused else ceil_div(K, BK)
    where = (chunks.table, chunks.sequences, T, HV)
    shared = {"V": V, "C": C, "PARTS": slices + 1, "PRECISION": p.precision}

    x = prepare(p, chunks, FOR_BACKWARD)
    if sent is not None:
        scan_map_back(p, chunks, x, do, sent)
        p.plan.pause()
    ahead, back, d_initial = scan_both_ways(p, chunks, x, do, d_final)

    dR, dv = p.scratch(chunks, V), token_output(p.v, chunks)
    dAqk, dAkk = (p.scratch(chunks, C, p.unbounded) for _ in range(2))
    dbeta_parts = p.scratch(chunks, slices + 1, single)
    p.plan.launch(
        grad_values_kernel, chunks.slots * HV,
        strided(p.v), strided(do), x.scalars, x.Akk, x.inverse, ahead.D, back.D, ahead.units, back.units,
        dR, dv, dAqk, dAkk, dbeta_parts, *where, **shared, BV=tile_for(V, values.values), **values.options,
    )  # fmt: skip
    blocks = {"states": ahead.states, "d_states": back.states, "D": ahead.D, "dR": dR, "dAqk": dAqk, "dAkk": dAkk}

    if fused:
        blocks |= {"scalars": x.scalars, "decay": x.decay, "dbeta_so_far": dbeta_parts}
        blocks |= {"units": ahead.units, "d_units": back.units, "shares": _shares(p, ahead, back)}
        dq, dk, dg, dbeta, gate_sums = hopper.grad_keys(p, chunks, do, d_final, blocks)
    else:
        dq_heads, dk_heads, dG = (p.scratch(chunks, K, single) for _ in range(3))
        p.plan.launch(
            grad_keys_kernel, chunks.slots * HV * slices,
            strided(p.q), strided(p.k), strided(do), p.state_view(p.initial_state), p.state_view(d_final),
            x.scalars, x.decay, x.gates, x.halvings, *blocks.values(), dq_heads, dk_heads, dG, dbeta_parts, *where,
            GROUP=HV // H, K=K, BK=BK, BV=tile_for(V, keys.values), **shared, **keys.options,
        )  # fmt: skip
        dg, gate_sums = _grad_gate(p, chunks, dG)
        dq, dk, dbeta = _grad_inputs(p, chunks, dq_heads, dk_heads, dbeta_parts)
    return [dq, dk, dv, dg, dbeta, *_grad_parameters(p, gate_sums), d_initial]
