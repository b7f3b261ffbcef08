"""The state that other ranks' maps make of a zero state. Each map is [HV, K, V + K]: B beside M, for S -> M S + B."""

import itertools
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..launch import MMA_SYNC, ceil_div, tile_for
from ..plan import plan_for
from ..tile_math import dot
from .tiles import in_block, load_block


@triton.jit(do_not_specialize=["before", "rank"])
def compose_kernel(
    maps: tl.tensor,
    before: tl.tensor,
    rank: tl.tensor,
    HV: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
):
    """Add to one rank's B what its M makes of the B of the rank `before`."""
    pid, rows, slices = tl.program_id(0), tl.cdiv(K, BK), tl.cdiv(V, BV)
    i_head = (pid // slices // rows).to(tl.int64)
    i_own, i_before = rank * HV + i_head, before * HV + i_head
    d_k, d_v = pid // slices % rows * BK + tl.arange(0, BK), pid % slices * BV + tl.arange(0, BV)
    p_B, m_B = in_block(maps, i_own, d_k, K, d_v, V + K)
    m_B &= d_v[None, :] < V
    S = tl.load(p_B, mask=m_B, other=0.0)
    for first in range(0, K, BK):
        inner = first + tl.arange(0, BK)
        M = load_block(maps, i_own, d_k, K, V + inner, V + K)
        S = dot(M, load_block(maps, i_before, inner, K, d_v, V + K), S, "tf32x3")
    tl.store(p_B, S, mask=m_B)


def _along(buffers: Sequence[Any], path: Any) -> Sequence[Any]:
    (maps,) = buffers
    _, HV, K, width = maps.shape
    V = width - K
    BK, BV = tile_for(K, 64), tile_for(V, 64)
    programs = HV * ceil_div(K, BK) * ceil_div(V, BV)
    for before, rank in itertools.pairwise(path):
        maps.plan.launch(compose_kernel, programs, maps, before, rank, HV, K=K, V=V, BK=BK, BV=BV, **MMA_SYNC)
    return []


def compose(maps: Tensor, path: range) -> Tensor:
    """[HV, K, V], after the ranks on `path` in turn. It overwrites `maps`: dense fp32, one for each rank."""
    plan_for(_along, [maps], path).run([maps])
    return maps[path[-1], ..., : -maps.shape[2]]
