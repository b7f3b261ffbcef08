"""Backward through the gate's running sum and its activation, per chunk."""

import triton
import triton.language as tl

from .gate import gate_parameters, log_decay_backward
from .sequences import locate_chunk
from .tiles import in_block


@triton.jit(do_not_specialize=["N", "T"])
def grad_gate_kernel(
    g: tl.tuple,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    lower_bound: tl.tensor,
    dG: tl.tensor,
    dg: tl.tensor,
    gate_sums: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    K: tl.constexpr,
    C: tl.constexpr,
    ALL_K: tl.constexpr,
    BT: tl.constexpr,
    GATE: tl.constexpr,
):
    """One warp walks back over the tokens, BT at a time, so the running sum needs no barrier."""
    i_block = tl.program_id(0).to(tl.int64)
    i_head = i_block % HV
    i_batch, first, m_chunk = locate_chunk(i_block // HV, table, N, T, C)
    count, d = tl.sum(m_chunk.to(tl.int32), 0), tl.arange(0, ALL_K)
    parameters = gate_parameters(A_log, dt_bias, i_head, d, K)
    p_g = g[0] + i_batch * g[1] + i_head * g[3] + d[None, :].to(tl.int64) * g[4]

    later = tl.zeros([ALL_K], tl.float32)
    dA_log = tl.zeros([ALL_K], tl.float32)
    ddt_bias = tl.zeros([ALL_K], tl.float32)
    for done in range(0, count, BT):
        c = count - 1 - done - tl.arange(0, BT)
        p_dG, mask = in_block(dG, i_block, c, C, d, K)
        t, mask = (first + c)[:, None], mask & (c[:, None] >= 0)
        b_dG = tl.load(p_dG, mask=mask, other=0.0)
        b_dg = tl.where(mask, tl.cumsum(b_dG, 0) + later[None, :], 0.0)
        later += tl.sum(b_dG, 0)
        if GATE != "given":
            raw = tl.load(p_g + t * g[2], mask=mask, other=0.0)
            b_dg, shares = log_decay_backward(b_dg, raw, parameters, lower_bound, GATE)
            dA_log += tl.sum(shares, 0)
            ddt_bias += tl.sum(b_dg, 0)
        tl.store(dg + ((i_batch * T + t) * HV + i_head) * K + d[None, :], b_dg.to(dg.dtype.element_ty), mask=mask)
    if GATE != "given":  # Sums per chunk, which the launcher adds in a fixed order: atomics would not be repeatable.
        tl.store(gate_sums + i_block * 2 * K + d, dA_log, mask=d < K)
        tl.store(gate_sums + i_block * 2 * K + K + d, ddt_bias, mask=d < K)


@triton.jit(do_not_specialize=["chunks", "HV"])
def gate_totals_kernel(
    gate_sums: tl.tensor,
    dA_log: tl.tensor,
    ddt_bias: tl.tensor,
    chunks: tl.tensor,
    HV: tl.tensor,
    K: tl.constexpr,
    ALL_K: tl.constexpr,
    ROWS: tl.constexpr,
):
    """One head's sums over all chunks, in a fixed order."""
    i_head, d = tl.program_id(0), tl.arange(0, ALL_K)
    for_A_log = tl.zeros([ROWS, ALL_K], tl.float32)
    for_dt_bias = tl.zeros([ROWS, ALL_K], tl.float32)
    for done in range(0, chunks, ROWS):
        i_chunk = (done + tl.arange(0, ROWS))[:, None].to(tl.int64)
        p, mask = gate_sums + (i_chunk * HV + i_head) * 2 * K + d[None, :], (i_chunk < chunks) & (d[None, :] < K)
        for_A_log += tl.load(p, mask=mask, other=0.0)
        for_dt_bias += tl.load(p + K, mask=mask, other=0.0)
    if dA_log is not None:
        tl.store(dA_log + i_head, tl.sum(for_A_log).to(dA_log.dtype.element_ty))
    if ddt_bias is not None:
        tl.store(ddt_bias + i_head * K + d, tl.sum(for_dt_bias, 0).to(ddt_bias.dtype.element_ty), mask=d < K)
