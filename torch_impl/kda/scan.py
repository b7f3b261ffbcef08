"""The sequential part of the chunkwise form: the state's walk over the chunks, forwards and backwards.

Columns of the state are independent, so each program takes one sequence, one head and a slice of V. It holds the
state transposed, [V, K]: as the left operand of every product, it goes from one to the next without leaving registers.

With SEGMENTS, a program takes one segment of a sequence, and its first state comes from the segments' maps.
"""

import triton
import triton.language as tl

from .pools import load_initial_state, slot_of
from .scaled import block_units, in_units, times_block, unit_pointers
from .sequences import chunk_of, cut_to_segment, locate_segment, locate_sequence
from .streams import fetch, put
from .tiles import load_tokens, state_pointers, store_tokens


@triton.jit(do_not_specialize=["pool_size", "N", "T", "each", "segment_size"])
def scan_kernel(
    q_in: tl.tensor,
    k_out: tl.tensor,
    W: tl.tensor,
    Aqk: tl.tensor,
    decay: tl.tensor,
    of_blocks: tl.tensor,
    U: tl.tensor,
    initial: tl.tuple,
    final: tl.tuple,
    o: tl.tensor,
    states: tl.tensor,
    D: tl.tensor,
    units: tl.tensor,
    has_initial: tl.tensor,
    slots: tl.tuple,
    pool_size: tl.tensor,
    IN_PLACE: tl.constexpr,
    table: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    segments: tl.tensor,
    each: tl.tensor,
    segment_size: tl.tensor,
    SEGMENTS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    ALL_K: tl.constexpr,
    BV: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    ONLY_LAST: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    slices = tl.cdiv(V, BV)
    i_seq, i_head = pid // slices // HV, pid // slices % HV
    source = i_seq
    if SEGMENTS == "walk":
        i_seq, earlier, later = locate_segment(source, segments, N, each)
        if later < 0:
            return
        source = tl.where(earlier > 0, source - 1, source + later)
    sequence = locate_sequence(i_seq + N - 1 if ONLY_LAST else i_seq, table, N, T, C)
    if SEGMENTS == "walk":
        sequence = cut_to_segment(sequence, earlier, segment_size, C)
    i_batch, start, length, first = sequence
    first_v = tl.program_id(0) % slices * BV
    d_k, d_v = tl.arange(0, ALL_K), first_v + tl.arange(0, BV)
    m_state = (d_v[:, None] < V) & (d_k[None, :] < K)

    if slots is not None:
        source = slot_of(slots, 1, pool_size, i_seq, 0)
        if source < 0:  # The results were cleared.
            return
    if IN_PLACE:
        if length == 0:  # Its slot may be a stale one, which another sequence is updating.
            return
    S = load_initial_state(initial, has_initial, i_seq, source, i_head, d_k, d_v, m_state)
    count = tl.cdiv(length, C).to(tl.int32)
    coming = block_units(of_blocks, first * HV + i_head, count > 0)  # Triton would not load them ahead.
    for n in range(count):
        i_block = (first + n) * HV + i_head
        q_unit, k_unit, Aqk_unit, W_unit = coming
        coming = block_units(of_blocks, i_block + HV, n + 1 < count)
        b_S, S_unit = in_units(S, DTYPE)
        b_S = b_S.to(DTYPE)
        recalled = times_block(b_S, S_unit * W_unit, tl.trans(fetch(W, i_block, 0, C, K, ALL_K)), None, PRECISION)
        b_D = -recalled if U is None else tl.trans(fetch(U, i_block, first_v, C, V, BV)) - recalled
        b_D, D_unit = in_units(b_D, DTYPE)
        b_D = b_D.to(DTYPE)
        if o is not None:
            b_o = times_block(b_S, S_unit * q_unit, tl.trans(fetch(q_in, i_block, 0, C, K, ALL_K)), None, PRECISION)
            b_o = times_block(b_D, D_unit * Aqk_unit, tl.trans(fetch(Aqk, i_block, 0, C, C, C)), b_o, PRECISION)
        b_k = fetch(k_out, i_block, 0, C, K, ALL_K)
        S = times_block(b_D, D_unit * k_unit, b_k, S * fetch(decay, i_block, 0, 1, K, ALL_K), PRECISION)
        if o is not None:
            store_tokens(o, chunk_of(i_batch, start, length, n, C), T, i_head, HV, d_v, V, tl.trans(b_o.to(DTYPE)))
        if states is not None:
            put(states, i_block, first_v, 0, V, K, b_S)
            put(D, i_block, 0, first_v, C, V, tl.trans(b_D))
        if units is not None:
            p_S, p_D = unit_pointers(units, i_block, d_v, V)
            tl.store(p_S, S_unit, mask=d_v < V)
            tl.store(p_D, D_unit, mask=d_v < V)
    if final is not None:
        target = state_pointers(final, source if IN_PLACE else i_seq, i_head, d_k, d_v)
        tl.store(target, S.to(final[0].dtype.element_ty), mask=m_state)


@triton.jit(do_not_specialize=["N", "T", "each", "segment_size"])
def scan_back_kernel(
    q_in: tl.tensor,
    k_out: tl.tensor,
    W: tl.tensor,
    Aqk: tl.tensor,
    decay: tl.tensor,
    of_blocks: tl.tensor,
    do: tl.tuple,
    d_final: tl.tuple,
    d_initial: tl.tuple,
    d_states: tl.tensor,
    dD: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    segments: tl.tensor,
    each: tl.tensor,
    segment_size: tl.tensor,
    SEGMENTS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    ALL_K: tl.constexpr,
    BV: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    pid = tl.program_id(0).to(tl.int64)
    slices = tl.cdiv(V, BV)
    i_seq, i_head = pid // slices // HV, pid // slices % HV
    source, target, reads, writes = i_seq, i_seq, True, True
    if SEGMENTS != "none":
        i_segment = i_seq
        i_seq, earlier, later = locate_segment(i_segment, segments, N, each)
        if later < 0:
            return
    sequence = locate_sequence(i_seq, table, N, T, C)
    if SEGMENTS == "maps":  # Nothing needs the first segment's map, so the final state's gradient takes its place.
        sequence = cut_to_segment(sequence, earlier, tl.where(earlier > 0, segment_size, 0), C)
        source, reads = i_seq, (earlier == 0) | (later == 0)
    if SEGMENTS == "walk":
        sequence = cut_to_segment(sequence, earlier, segment_size, C)
        source, target, writes = tl.where(later > 0, i_segment + 1, i_segment - earlier), i_seq, earlier == 0
    i_batch, start, length, first = sequence
    first_v = tl.program_id(0) % slices * BV
    d_k, d_v = tl.arange(0, ALL_K), first_v + tl.arange(0, BV)
    m_state = (d_v[:, None] < V) & (d_k[None, :] < K)

    dS = tl.zeros([BV, ALL_K], tl.float32)
    if d_final is not None:
        if reads:
            dS = tl.load(state_pointers(d_final, source, i_head, d_k, d_v), mask=m_state, other=0.0)
    count, one = tl.cdiv(length, C).to(tl.int32), tl.full([BV], 1.0, tl.float32)
    coming = block_units(of_blocks, (first + count - 1) * HV + i_head, count > 0)
    for back in range(count):
        n = count - 1 - back
        i_block = (first + n) * HV + i_head
        q_unit, k_unit, Aqk_unit, W_unit = coming
        coming = block_units(of_blocks, i_block - HV, n > 0)
        b_dS, dS_unit = in_units(dS, DTYPE)
        b_dS = b_dS.to(DTYPE)
        b_do = tl.trans(load_tokens(do, chunk_of(i_batch, start, length, n, C), i_head, d_v, V).to(DTYPE))
        b_dD = times_block(b_do, one * Aqk_unit, fetch(Aqk, i_block, 0, C, C, C), None, PRECISION)
        b_dD = times_block(b_dS, dS_unit * k_unit, tl.trans(fetch(k_out, i_block, 0, C, K, ALL_K)), b_dD, PRECISION)
        b_dD, dD_unit = in_units(b_dD, DTYPE)
        b_q = fetch(q_in, i_block, 0, C, K, ALL_K)
        dS = times_block(b_do, one * q_unit, b_q, dS * fetch(decay, i_block, 0, 1, K, ALL_K), PRECISION)
        dS = times_block((-b_dD).to(DTYPE), dD_unit * W_unit, fetch(W, i_block, 0, C, K, ALL_K), dS, PRECISION)
        if d_states is not None:
            put(d_states, i_block, first_v, 0, V, K, b_dS)
            put(dD, i_block, 0, first_v, C, V, tl.trans(b_dD.to(DTYPE)))
        if units is not None:
            p_dS, p_dD = unit_pointers(units, i_block, d_v, V)
            tl.store(p_dS, dS_unit, mask=d_v < V)
            tl.store(p_dD, dD_unit, mask=d_v < V)
    if d_initial is not None:
        if writes:
            tl.store(state_pointers(d_initial, target, i_head, d_k, d_v), dS, mask=m_state)
