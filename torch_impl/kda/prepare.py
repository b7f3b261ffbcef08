"""The part of the chunkwise form that needs no state: after decays.py, the scores, the solve, W and U."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..buffers import Array
from ..launch import ceil_div, strided, tile_for
from ..tile_math import dot
from . import hopper
from .decays import decays_kernel, load_factors, norms_kernel
from .problem import Problem
from .scaled import BLOCKS_WITH_UNITS
from .scores import add_scores
from .sequences import Chunks, locate_chunk
from .solve import invert
from .spans import SLICE_SIZE, load_gates, load_halvings, row_numbers
from .tiles import load_block, load_tokens, store_block
from .tilings import tiling


class Prepared(NamedTuple):
    """Blocks [chunks, HV, C, ...] in the operands' dtype, unless noted. G is the gate's running sum in a chunk."""

    q_in: Array  # scale * q * exp(G)
    k_in: Array  # beta * k * exp(G); W overwrites it, except in a trace
    k_out: Array  # k * exp(G_C - G)
    W: Array
    U: Array
    Aqk: Array
    decay: Array  # exp(G_C): fp32 [chunks, HV, K]
    scalars: Array  # fp32 [chunks, HV, 3, C]: beta, and the factors that scale q and k
    gates: tuple[Array, Array]  # fp16: see `split_gate`. bf16 needs the first only, and has it twice.
    halvings: Array  # int32 [chunks, HV, slices]: see spans.py
    Akk: Array  # fp32, before its rows are scaled by beta; empty in a plain forward. Only a trace has all its zeros.
    inverse: Array  # empty in a plain forward
    g: Array  # the log decay in fp32; empty except in a trace
    units: Array | None  # fp32 [chunks, HV, 5], for the blocks of scaled.py


# What to store beyond the forward's needs. It is a run-time value, so that a trace runs the very binary that ships.
FOR_FORWARD, FOR_BACKWARD, FOR_TRACE = 0, 1, 2


@triton.jit(do_not_specialize=["N", "T", "keep"])
def prepare_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    keep: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    HV: tl.tensor,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    LEVELS: tl.constexpr,
    BK: tl.constexpr,
    OPERANDS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    DTYPE: tl.constexpr = out.W.dtype.element_ty
    i_block = tl.program_id(0).to(tl.int64)
    i_head = i_block % HV
    tokens = locate_chunk(i_block // HV, table, N, T, C)
    beta, q_factor, k_factor = load_factors(out.scalars, i_block, C)
    c, i = tl.arange(0, C), row_numbers(C, C)

    both = tl.zeros([C, C], tl.float32)
    Akk = tl.zeros([C, C], tl.float32)
    for first in range(0, K, BK):
        d = first + tl.arange(0, BK)
        gates, halvings = load_gates(out.gates, i_block, d, K, C), load_halvings(out.halvings, i_block, first, K, C)
        b_q, b_k = load_tokens(q, tokens, i_head // GROUP, d, K), load_tokens(k, tokens, i_head // GROUP, d, K)
        both, Akk = add_scores(both, Akk, b_q, b_k, gates, halvings, i, C, DTYPE, PRECISION)
    Aqk = tl.where(c[None, :] <= i, both * q_factor[:, None] * k_factor[None, :], 0.0)
    Akk = tl.where(c[None, :] < i, (Akk + tl.trans(both)) * k_factor[:, None] * k_factor[None, :], 0.0)
    store_block(out.Aqk, i_block, c, C, c, C, Aqk)
    if keep > 0:
        store_block(out.Akk, i_block, c, C, c, C, Akk)

    # The next slices arrive during the solve, or the products before them. Products wider than C would change layout.
    k_in, b_v = load_block(out.k_in, i_block, c, C, c, K), load_tokens(v, tokens, i_head, c, V)
    inverse = invert(Akk * beta[:, None], C, LEVELS, OPERANDS, PRECISION).to(DTYPE)
    if keep > 0:
        store_block(out.inverse, i_block, c, C, c, C, inverse)
    for first in range(0, K if K > V else V, C):
        W = dot(inverse, k_in, None, PRECISION)
        U = dot(inverse, (b_v * beta[:, None]).to(DTYPE), None, PRECISION)
        following = first + C + c
        k_in, b_v = load_block(out.k_in, i_block, c, C, following, K), load_tokens(v, tokens, i_head, following, V)
        store_block(out.W, i_block, c, C, first + c, K, W)
        store_block(out.U, i_block, c, C, first + c, V, U)


def prepare(p: Problem, chunks: Chunks, keep: int) -> Prepared:
    _, T, H, HV, K, V = p.sizes
    C, single, fused = chunks.size, torch.float32, p.cuda_chunks
    width = tile_for(K, SLICE_SIZE.value // C)  # of a slice of K
    W, high = p.scratch(chunks, K), p.scratch(chunks, 0 if fused else K, torch.float16)
    out = Prepared(
        q_in=p.scratch(chunks, K),
        k_in=p.scratch(chunks, K) if keep == FOR_TRACE else W,
        k_out=p.scratch(chunks, K),
        W=W,
        U=p.scratch(chunks, V, p.unbounded),
        Aqk=p.scratch(chunks, C),
        decay=p.q.new_empty((chunks.slots, HV, K), dtype=single),
        scalars=p.q.new_empty((chunks.slots, HV, 3, C), dtype=single),
        gates=(high, high if fused or p.q.dtype == torch.bfloat16 else p.scratch(chunks, K, torch.float16)),
        halvings=p.q.new_empty((chunks.slots, HV, ceil_div(K, width)), dtype=torch.int32),
        Akk=p.scratch(chunks, C if keep >= FOR_BACKWARD else 0, single),
        inverse=p.scratch(chunks, C if keep >= FOR_BACKWARD else 0),
        g=p.scratch(chunks, K if keep == FOR_TRACE else 0, single),
        units=p.q.new_empty((chunks.slots, HV, BLOCKS_WITH_UNITS.value), dtype=single) if p.scaled else None,
    )
    if fused:
        hopper.prepare(p, chunks, out, keep)
        return out
    tiles, where = tiling(p), (chunks.table, chunks.sequences, T, HV)
    shared = {"GROUP": HV // H, "K": K, "C": C, "LEVELS": C.bit_length() - 1, "PRECISION": p.precision}
    if norms_first := p.l2norm and K > width:
        p.plan.launch(
            norms_kernel, chunks.slots * HV, strided(p.q), strided(p.k), out.scalars, p.scale, *where,
            HV // H, K, tile_for(K), C, num_warps=8,
        )  # fmt: skip
    p.plan.launch(
        decays_kernel, out.halvings.numel(),
        strided(p.q), strided(p.k), strided(p.beta), *p.gate_arguments, out, p.scale, int(keep == FOR_TRACE), *where,
        BK=width, L2NORM=p.l2norm, NORMS_ARE_STORED=norms_first, GATE=p.gate,
        BETA_MAX=p.beta_max, **shared, **tiles.decays.options,
    )  # fmt: skip
    # The solve can use fp16, which is as fine as tf32 and twice as fast, where the options keep its entries below 2.
    in_fp16 = p.q.dtype == torch.bfloat16 and p.has_all_activations
    p.plan.launch(
        prepare_kernel, chunks.slots * HV, strided(p.q), strided(p.k), strided(p.v), out, keep, *where,
        V=V, BK=tile_for(K, tiles.prepare.keys), OPERANDS=tl.float16 if in_fp16 else tl.float32,
        **shared, **tiles.prepare.options,
    )  # fmt: skip
    return out
