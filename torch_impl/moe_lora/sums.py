"""The launches that sum over each expert's places: the gradients of the weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ..buffers import Array
from ..launch import MMA_SYNC, ceil_div, stages_that_fit, strided, tile_for
from . import hopper
from .activation import activation_back_kernel
from .grouped import Grouped
from .instructions import is_pipelined
from .operands import Projection, Rows
from .outer import outer_kernel
from .twofold import add_shares_kernel, twofold_kernel
from .views import fixed_view

_WIDEST = 128  # of a term's tile. Every rank fits.
_WIDEST_SHARES = 32  # of a low in twofold.py. Wider shares would take more bytes than a second pass.


class Term(NamedTuple):
    """out[expert] = the sum over its places of the outer product of some row and low[place]."""

    low: Array  # [P, R or more], dense
    out: Array  # [E, the row's length, R]


class _Argument(NamedTuple):
    low: Any
    out: Any
    R: tl.constexpr
    WIDTH: tl.constexpr
    BR: tl.constexpr


def _dense_view(low: Array) -> tuple[Any, ...]:
    return (low, *map(tl.constexpr, (0, *low.stride())))


def _argument(term: Term | None) -> _Argument | None:
    if term is None:
        return None
    sizes = term.out.shape[2], term.low.shape[1], tile_for(term.low.shape[1], _WIDEST)
    return _Argument(_dense_view(term.low), fixed_view(term.out), *map(tl.constexpr, sizes))


def outer(grouped: Grouped, rows: Rows, *terms: Term | None) -> None:
    """Sum the terms that share these rows: any one, or two of LoRA's factors."""
    if not (live := [term for term in terms if term is not None]):
        return
    (E, H, R), item = live[0].out.shape, live[0].low.element_size()
    width = sum(tile_for(term.low.shape[1], _WIDEST) for term in live)
    BM, BH = grouped.path.rows // 2 if item == 2 else 32, tile_for(H, 64 if grouped.dtype == torch.float32 else 128)
    warps = 8 if width > (128 if grouped.dtype == torch.float16 else 64) else 4
    # The tokens' indices take a stage of their own.
    stages = stages_that_fit(rows.values.device, 5 if R > _WIDEST and item == 2 else 3, BM * (BH + width) * item)
    options = {} if is_pipelined(rows.values, [term.low[None] for term in live]) else MMA_SYNC
    grouped.plan.launch(
        outer_kernel, ceil_div(H, BH) * E * ceil_div(R, _WIDEST),
        strided(rows.values), rows.sources, *map(_argument, (*live, None)[:2]),
        grouped.routing, E, H, BM, BH, grouped.precision,
        num_warps=warps, num_stages=stages, **options,
    )  # fmt: skip


def _add_shares(
    grouped: Grouped, shares: Array, lows: Sequence[Array], scalings: Sequence[float], weights: Array | None = None
) -> None:
    (count, P, BR), BM = shares.shape, 1024 // lows[0].shape[1]
    grouped.plan.launch(
        add_shares_kernel, ceil_div(P, BM), fixed_view(shares), tuple(map(_dense_view, lows)), tuple(scalings), weights,
        grouped.routing, count // len(lows), grouped.E, BR, BM,
    )  # fmt: skip


def weighted_low(grouped: Grouped, low: Array) -> Array:
    """Return low times each place's routing weight."""
    grouped.plan.free_early(weighted := low.new_empty(low.shape))
    _add_shares(grouped, low[None], [weighted], [1.0], grouped.routing.weights)
    return weighted


def takes_outer_and_low(d: Array, term: Term | None) -> bool:
    """Return whether one pass over d [P, D] is faster than `outer` and `Grouped.low_rank`."""
    return term is not None and term.low.shape[1] <= _WIDEST_SHARES and is_pipelined(d[None], [term.low[None]])


def outer_and_low(
    grouped: Grouped, d: Array, terms: Sequence[Any], backs: Sequence[Projection], lows: Sequence[Array]
) -> None:
    """From the gradients d [ways, P, D] of gate and up, sum the terms of their Bs and fill the lows of `backs`.

    Those are the transposed projections. One with no adapter is left out. Two that are alike share a launch.
    """
    if not (factors := [back.A for back in backs if back.A is not None]):
        return
    (ways, P, D), BR = d.shape, lows[0].shape[1]
    count = ways * ceil_div(D, BD := tile_for(D, 256))  # of shares
    kinds = {back.A and (back.rank, back.A.stride(), term.out.dtype) for term, back in zip(terms, backs, strict=True)}
    # The shares of both ways must be no larger than the rows that the input's gradient needs later.
    has_room = count * BR * torch.float32.itemsize * grouped.path.parts <= backs[0].W.shape[1] * d.element_size()
    if ways == 2 and (len(kinds) > 1 or not has_room):
        for way in (slice(0, 1), slice(1, 2)):
            outer_and_low(grouped, d[way], terms[way], backs[way], lows[way])
        return
    grouped.plan.free_early(shares := d.new_empty((count, P, BR), dtype=torch.float32))
    grouped.plan.launch(
        twofold_kernel, count * grouped.E,
        strided(d), _dense_view(terms[0].low), fixed_view(factors[0]), fixed_view(terms[0].out),
        (terms[-1].low, factors[-1], terms[-1].out), fixed_view(shares), grouped.routing, grouped.E,
        D, backs[0].rank, BR, 64, BD, num_warps=4, num_stages=3,
    )  # fmt: skip
    _add_shares(grouped, shares, lows, [back.scaling for back in backs])


def base_outer(grouped: Grouped, x: Array, term: Term | None) -> None:
    """Sum the term of a base weight, whose row is x[token]."""
    if term is not None and grouped.path.cuda and hopper.takes_outer(x, term.low):
        hopper.outer(grouped.routing, x, term.low, term.out)
    else:
        outer(grouped, grouped.by_token(x), term)


def activation_back(
    grouped: Grouped, gate_up: Array, d: Array, weighted: Array | None, terms: Sequence[Term | None]
) -> Array:
    """Launch `activation_back_kernel`, and sum the terms of gate's B, up's B and down's A.

    Returns the shares [column tiles, P] of the routing weights' gradient, by pair.
    """
    (_, P, I), BM, BN = d.shape, grouped.path.activation_rows, 64
    warps, apart = BM // 8, []
    if sum(term.low.shape[1] for term in terms if term) > 96:  # The sums would crowd the tiles out of the registers.
        BM, BN, warps = 16, 32, 2
        apart, terms = [*terms[:2]], [None, None, terms[2]]
    BN, stages = tile_for(I, BN), 2 if grouped.dtype == torch.float32 else 3
    grouped.plan.clear(shares := d.new_empty((ceil_div(I, BN), P), dtype=torch.float32))
    grouped.plan.launch(
        activation_back_kernel, grouped.E * shares.shape[0],
        *gate_up, *d, weighted, shares, *map(_argument, terms), grouped.routing, P, I, BM, BN, stages,
        grouped.precision, num_warps=warps, **MMA_SYNC,
    )  # fmt: skip
    for way, term in enumerate(apart):
        outer(grouped, Rows(d[way][None]), term)
    return shares
