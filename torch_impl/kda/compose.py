"""Composing the maps of consecutive runs of tokens: those of other ranks, or the segments of a sequence on one card.

A run of tokens takes the state S to M S + B. The first run's B is already the state after it, so its M is never read.
Each later B is replaced by the state after that run.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..buffers import Array
from ..launch import MMA_SYNC, ceil_div, strided, tile_for
from ..plan import plan_for
from ..tile_math import await_turn, dot
from .sequences import Chunks
from .tiles import state_pointers


class Maps(NamedTuple):
    """The maps of all runs. A 16-bit M would round a state that only decays, so it comes without its diagonal."""

    added: Array  # B: fp32 [runs, HV, K, V]
    carried: Array  # M: [runs, HV, K, K]
    diagonal: Array | None = None  # what is still to be added to M's diagonal: dense fp32 [runs, HV, K]


@triton.jit(do_not_specialize=["N", "first_run", "runs", "step", "unused"])
def compose_kernel(
    added: tl.tuple,
    carried: tl.tuple,
    diagonal: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    first_run: tl.tensor,
    runs: tl.tensor,
    step: tl.tensor,
    unused: tl.tensor,
    HV: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    ALL_K: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    """A program takes one sequence, one head and a slice of V. Each sequence leaves out its last `unused` runs."""
    await_turn(STARTS_EARLY)
    pid, slices = tl.program_id(0).to(tl.int64), tl.cdiv(V, BV)
    i_seq, i_head = pid // slices // HV, pid // slices % HV
    if table is None:
        first, count = first_run + i_seq * runs, runs
    else:
        first = tl.load(table + N + 1 + i_seq)
        count = (tl.load(table + N + 2 + i_seq) - first).to(tl.int32)
    first = tl.where(step > 0, first, first + count - 1)
    d_k, d_v = tl.arange(0, ALL_K), tl.program_id(0) % slices * BV + tl.arange(0, BV)
    m_state = (d_v[:, None] < V) & (d_k[None, :] < K)

    S = tl.load(state_pointers(added, first, i_head, d_k, d_v), mask=m_state, other=0.0)
    for n in tl.range(1, count - unused, num_stages=STAGES):
        run = first + n * step
        own = state_pointers(added, run, i_head, d_k, d_v)
        after = tl.load(own, mask=m_state, other=0.0)
        if diagonal is not None:
            after += S * tl.load(diagonal + (run * HV + i_head) * K + d_k[None, :], mask=d_k[None, :] < K, other=0.0)
        if BK < ALL_K:  # A tile in registers cannot be sliced, so the state is read back.
            tl.debug_barrier()
        for left in tl.static_range(0, K, BK):
            inner = left + tl.arange(0, BK)
            if BK == ALL_K:
                part = S
            else:
                m_part = (d_v[:, None] < V) & (inner[None, :] < K)
                part = tl.load(state_pointers(added, run - step, i_head, inner, d_v), mask=m_part, other=0.0)
            m_carried = (inner[:, None] < K) & (d_k[None, :] < K)
            M = tl.load(state_pointers(carried, run, i_head, d_k, inner), mask=m_carried, other=0.0)
            after = dot(part.to(M.dtype), M, after, PRECISION)
        S = after
        tl.store(own, S, mask=m_state)


def plan_composition(maps: Maps, runs: Chunks, *, backwards: bool = False, first: int = 0, unused: int = 1) -> None:
    """Plan the composition of each sequence's runs, which start at the map `first`. Its `unused` last are left out."""
    _, HV, K, V = maps.added.shape
    if maps.diagonal is None:
        BK, BV, precision, options = tile_for(K, 32), tile_for(V, 32), "tf32x3", {"STAGES": 1, **MMA_SYNC}
    else:  # The steps wait for each other, so each is kept short, and its loads run ahead.
        BK, BV, precision = tile_for(K), 16, "tf32"
        options = {"STAGES": 5 if maps.carried.dtype == torch.bfloat16 else 3, "num_warps": 8}
    maps.added.plan.launch(
        compose_kernel, runs.sequences * HV * ceil_div(V, BV),
        strided(maps.added), strided(maps.carried), maps.diagonal, runs.table, runs.sequences, first, runs.each,
        -1 if backwards else 1, unused, HV,
        K=K, V=V, ALL_K=tile_for(K), BK=BK, BV=BV, PRECISION=precision, **options,
    )  # fmt: skip


def _along(buffers: Sequence[Array], path: range) -> Sequence[Array]:
    (both,) = buffers
    V = both.shape[3] - both.shape[2]
    if len(path) > 1:
        maps, ranks = Maps(both[:, :, :, :V], both[:, :, :, V:]), Chunks(1, 1, len(path), None, each=len(path))
        plan_composition(maps, ranks, backwards=path.step < 0, first=min(path), unused=0)
    return []


def compose(maps: Tensor, path: range) -> Tensor:
    """Return the state [HV, K, V] after the ranks on `path`. It overwrites `maps`: each rank's B beside its M."""
    plan_for(_along, [maps], path).run([maps])
    return maps[path[-1], ..., : -maps.shape[2]]
