"""The backward of silu(gate) * up, with every gradient that needs the same tiles, in one pass over them."""

import triton
import triton.language as tl

from ..tile_math import sigmoid
from .outer import add_outer, new_sum, store_sum
from .views import below


@triton.jit(do_not_specialize=["P"])
def activation_back_kernel(
    gates: tl.tensor,
    ups: tl.tensor,
    d_gates: tl.tensor,
    d_ups: tl.tensor,
    weighted: tl.tensor,
    d_weights: tl.tensor,
    gate_b: tl.tuple,
    up_b: tl.tuple,
    down_a: tl.tuple,
    routing: tl.tuple,
    P: tl.tensor,
    I: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A program takes BN columns of one expert through all its places, so its sums need no atomics.

    The first five are dense [P, I]. `d_gates` comes as dy times the down projection, not yet weighted, and leaves as
    the gradient of gate. `weighted`, unless it is None, gets the weighted activation. `d_weights` [column tiles, P]
    gets this tile's share of each routing weight's gradient, by pair.
    """
    ACROSS: tl.constexpr = (I + BN - 1) // BN
    DTYPE: tl.constexpr = gates.dtype.element_ty
    expert, i_columns = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    start, end = tl.load(routing.bounds + 2 * expert), tl.load(routing.bounds + 2 * expert + 1)
    columns, m_columns = i_columns * BN + tl.arange(0, BN), below(i_columns * BN, BN, I)
    d_gate_b, d_up_b, d_down_a = new_sum(gate_b, BN), new_sum(up_b, BN), new_sum(down_a, BN)
    tile = tl.arange(0, BM)[:, None] * I + columns[None, :]
    for first in tl.range(start, end, BM, num_stages=STAGES):
        places = first + tl.arange(0, BM)
        m_places = places < end
        corner, mask = tl.cast(first, tl.int64) * I, m_places[:, None] & m_columns[None, :]
        pairs = tl.load(routing.pairs + places, mask=m_places, other=0)
        weight = tl.load(routing.weights + places, mask=m_places, other=0.0)[:, None]
        gate = tl.load(gates + corner + tile, mask=mask, other=0.0).to(tl.float32)
        up = tl.load(ups + corner + tile, mask=mask, other=0.0).to(tl.float32)
        d_hidden = tl.load(d_gates + corner + tile, mask=mask, other=0.0).to(tl.float32)

        share = sigmoid(gate)
        silu = gate * share
        hidden = silu * up
        # The weight's gradient is dy . down(hidden), which is this sum too, so down's output need not be kept.
        tl.store(d_weights + i_columns.to(tl.int64) * P + pairs, tl.sum(d_hidden * hidden, 1), mask=m_places)
        d_hidden *= weight
        d_gate = (d_hidden * up * (share + silu * (1.0 - share))).to(DTYPE)
        d_up = (d_hidden * silu).to(DTYPE)
        hidden = (hidden * weight).to(DTYPE)
        tl.store(d_gates + corner + tile, d_gate, mask=mask)
        tl.store(d_ups + corner + tile, d_up, mask=mask)
        if weighted is not None:
            tl.store(weighted + corner + tile, hidden, mask=mask)
        d_gate_b = add_outer(d_gate_b, gate_b, 0, places, m_places, d_gate, PRECISION)
        d_up_b = add_outer(d_up_b, up_b, 0, places, m_places, d_up, PRECISION)
        d_down_a = add_outer(d_down_a, down_a, 0, places, m_places, hidden, PRECISION)
    store_sum(d_gate_b, gate_b, 0, expert, columns, m_columns)
    store_sum(d_up_b, up_b, 0, expert, columns, m_columns)
    store_sum(d_down_a, down_a, 0, expert, columns, m_columns)
