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
from .prepare import FOR_BACKWARD, Prepared, prepare
from .problem import Problem
from .scaled import shares_kernel
from .sequences import Chunks
from .tilings import tiling
from .walks import Walk, scan_both_ways, scan_map_back


def _grad_gate(p: Problem, chunks: Chunks, dG: Array) -> tuple[Array, Array]:
    (_, T, _, HV, K, _), C = p.sizes, chunks.size
    dg, gate_sums = token_output(p.g, chunks), p.new_gate_sums(chunks)
    p.plan.launch(
        grad_gate_kernel, chunks.slots * HV,
        *p.gate_arguments, dG, dg, gate_sums, chunks.table, chunks.sequences, T, HV,
        K=K, C=C, ALL_K=tile_for(K), BT=4 if K > 64 else min(C, 1024 // tile_for(K)), GATE=p.gate, num_warps=1,
    )  # fmt: skip
    return dg, gate_sums


def _grad_parameters(p: Problem, gate_sums: Array) -> list[Array]:
    (chunks, HV, _, K), given = gate_sums.shape, (p.A_log, p.dt_bias)
    found = [None if x is None else x.new_empty(x.shape) for x in given]
    if any(found):
        sizes = {"K": K, "ALL_K": tile_for(K), "ROWS": 8192 // tile_for(K)}
        p.plan.launch(gate_totals_kernel, HV, gate_sums, *found, chunks, HV, **sizes, num_warps=8)
    return [x or p.q.new_empty((0,)) for x in found]


def _grad_inputs(p: Problem, chunks: Chunks, dq_heads: Array, dk_heads: Array, dbeta_parts: Array) -> list[Array]:
    (_, T, H, HV, K, _), parts = p.sizes, dbeta_parts.shape[3]
    dq, dk, dbeta = (token_output(x, chunks) for x in (p.q, p.k, p.beta))
    p.plan.launch(
        grad_inputs_kernel, chunks.slots * H,
        strided(p.q), strided(p.k), strided(p.beta), dq_heads, dk_heads, dbeta_parts, dq, dk, dbeta, chunks.table,
        p.scale, chunks.sequences, T, H, GROUP=HV // H, K=K, C=chunks.size, ALL_K=tile_for(K),
        PARTS=parts, ALL_PARTS=tile_for(parts), L2NORM=p.l2norm, BETA_MAX=p.beta_max,
        num_warps=8 if chunks.size * K > 4096 else 4,
    )  # fmt: skip
    return [dq, dk, dbeta]


def _shares(p: Problem, x: Prepared, ahead: Walk, back: Walk) -> Array:
    chunks, HV, V, _ = ahead.states.shape
    shares = p.q.new_empty((chunks, HV, 4, V + 2), dtype=torch.float32)
    units = (x.units, ahead.units, back.units)
    p.plan.launch(shares_kernel, chunks * HV, *units, shares, V=V, ALL_V=tile_for(V), num_warps=1)
    return shares


def _grad_values(
    p: Problem, chunks: Chunks, x: Prepared, ahead: Walk, back: Walk, do: Array, dv: Array, parts: int
) -> list[Array]:
    """Fill in dv. Return dR, dAqk, dAkk and room for the parts of dbeta, of which the last is filled in."""
    (_, T, _, HV, _, V), C, tile = p.sizes, chunks.size, tiling(p).grad_values
    dR, dbeta_parts = p.scratch(chunks, V), p.scratch(chunks, parts, torch.float32)
    dAqk, dAkk = (p.scratch(chunks, C, p.unbounded) for _ in range(2))
    p.plan.launch(
        grad_values_kernel, chunks.slots * HV,
        strided(p.v), strided(do), x.scalars, x.Akk, x.inverse, ahead.D, back.D, x.units, ahead.units, back.units,
        dR, dv, dAqk, dAkk, dbeta_parts, chunks.table, chunks.sequences, T, HV,
        V=V, C=C, PARTS=parts, PRECISION=p.precision, BV=tile_for(V, tile.values), **tile.options,
    )  # fmt: skip
    return [dR, dAqk, dAkk, dbeta_parts]


def _chunks_in_cuda(
    p: Problem, chunks: Chunks, x: Prepared, ahead: Walk, back: Walk, do: Array, d_final: Array | None, dv: Array
) -> list[Array]:
    blocks = {"states": ahead.states, "d_states": back.states, "D": ahead.D, "scalars": x.scalars, "decay": x.decay}
    if hopper.grad_keys_solves(p):
        blocks |= {"dR": back.D, "inverse": x.inverse, "Akk": x.Akk}
    else:
        dR, dAqk, dAkk, dbeta = _grad_values(p, chunks, x, ahead, back, do, dv, parts=1)
        blocks |= {"dR": dR, "dAqk": dAqk, "dAkk": dAkk, "dbeta_so_far": dbeta}
    if p.scaled:
        blocks |= {"units": ahead.units, "d_units": back.units, "shares": _shares(p, x, ahead, back)}
    return hopper.grad_keys(p, chunks, do, d_final, dv, blocks)


def _chunks_in_triton(
    p: Problem, chunks: Chunks, x: Prepared, ahead: Walk, back: Walk, do: Array, d_final: Array | None, dv: Array
) -> list[Array]:
    (_, T, H, HV, K, V), tile = p.sizes, tiling(p).grad_keys
    slices = ceil_div(K, BK := tile_for(K, tile.keys))
    dR, dAqk, dAkk, dbeta_parts = _grad_values(p, chunks, x, ahead, back, do, dv, parts=slices + 1)
    dq_heads, dk_heads, dG = (p.scratch(chunks, K, torch.float32) for _ in range(3))
    p.plan.launch(
        grad_keys_kernel, chunks.slots * HV * slices,
        strided(p.q), strided(p.k), strided(do), p.state_view(p.initial_state), p.state_view(d_final),
        x.scalars, x.decay, x.gates, x.halvings, ahead.states, back.states, ahead.D, dR, dAqk, dAkk,
        dq_heads, dk_heads, dG, dbeta_parts, chunks.table, chunks.sequences, T, HV,
        GROUP=HV // H, K=K, V=V, C=chunks.size, BK=BK, BV=tile_for(V, tile.values), PARTS=slices + 1,
        PRECISION=p.precision, **tile.options,
    )  # fmt: skip
    dg, gate_sums = _grad_gate(p, chunks, dG)
    dq, dk, dbeta = _grad_inputs(p, chunks, dq_heads, dk_heads, dbeta_parts)
    return [dq, dk, dg, dbeta, gate_sums]


def backward(p: Problem, do: Array, d_final: Array | None, sent: Array | None = None) -> list[Array]:
    """Gradients of q, k, v, g, beta, A_log, dt_bias and the initial state; no elements for an absent input.

    With `sent`, the result of `scan_map_back` goes there, and the plan pauses before it reads `d_final`.
    """
    chunks = p.chunks()
    x = prepare(p, chunks, FOR_BACKWARD)
    if sent is not None:
        scan_map_back(p, chunks, x, do, sent)
        p.plan.pause()
    ahead, back, d_initial = scan_both_ways(p, chunks, x, do, d_final)
    dv, in_chunks = token_output(p.v, chunks), _chunks_in_cuda if p.cuda_chunks else _chunks_in_triton
    dq, dk, dg, dbeta, gate_sums = in_chunks(p, chunks, x, ahead, back, do, d_final, dv)
    return [dq, dk, dv, dg, dbeta, *_grad_parameters(p, gate_sums), d_initial]
