"""Which products the CUDA kernels take, and their arguments. The build checks the names here against the structs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ... import nvrtc
from ...buffers import Array, Size
from ...cuda.tensor_map import SIDE, TensorMap
from ...launch import aligned, card, ceil_div
from ..operands import Projection, Rows
from ..route import Routing

FOLDER = Path(__file__).parent
ROWS, COLUMNS = 128, 256  # of a tile
_PAIR = 2  # programs in a cluster of project.cu
_PIECE = 8  # bf16 values in 16 bytes
_SLICE = 16  # terms of the sum in one instruction
_STORE, _ACTIVATE, _ACTIVATE_BACK = range(3)
_RESULTS = ("out", "gates", "ups", "d_ups", "weighted", "shares")  # in the order of project.cu


def _is_mappable(x: Array) -> bool:
    """Return whether a tensor map can describe x."""
    return x.dtype == torch.bfloat16 and aligned(x) and all(stride != 0 for stride in x.stride())


def _has_whole_pieces(x: Array) -> bool:
    """Return whether the kernels can read the rows of x, 16 bytes at a time."""
    return _is_mappable(x) and x.shape[-1] % _PIECE == 0 and x.stride(-2) < 2**30


def _transposed(projections: Sequence[Projection]) -> bool:
    return not _is_mappable(projections[0].W)


def takes_project(rows: Rows, projections: Sequence[Projection]) -> bool:
    weights = [p.W.mT if _transposed(projections) else p.W for p in projections]
    return (
        _has_whole_pieces(rows.values) and all(map(_is_mappable, weights)) and projections[0].W.shape[1] % _PIECE == 0
    )


def takes_outer(x: Array, dense: Array) -> bool:
    return _has_whole_pieces(x) and _has_whole_pieces(dense)


def _mappable_factor(factor: Array) -> Array:
    """Return an adapter's factor, or else a copy whose rows are padded. The map hides the padding."""
    if _is_mappable(factor):
        return factor
    E, rows, columns = factor.shape
    copy = factor.new_empty((E, rows, ceil_div(columns, _PIECE) * _PIECE))[:, :, :columns]
    factor.plan.call(torch.Tensor.copy_, copy, factor)
    return copy


def _matrix_map(x: Array, transposed: bool) -> TensorMap:
    """Return the map of W or B. Where the sum runs down a panel, a short one needs only some of its rows."""
    if transposed:
        return TensorMap.of(x, min(SIDE, ceil_div(x.shape[1], _SLICE) * _SLICE))
    return TensorMap.of(x)


def _maps(rows: Array | None, p: Projection | None, low: Array, transposed: bool) -> dict[str, TensorMap]:
    maps = {"rows": TensorMap.of(rows), **dict.fromkeys(("W", "low", "B"), TensorMap.of(None))}
    if p is not None:
        maps["W"] = _matrix_map(p.W.mT if transposed else p.W, transposed)
    if p is not None and p.B is not None:
        maps["low"] = TensorMap.of(low[None])
        maps["B"] = _matrix_map(_mappable_factor(p.B.mT if transposed else p.B), transposed)
    return maps


def _launch(name: str, out: Array, most_tiles: Size, fields: dict[str, Any], cluster: int, **defines: int) -> None:
    programs = cluster * min(ceil_div(most_tiles, cluster), card(out.device).multiprocessors // cluster)
    kernel = nvrtc.Kernel(
        FOLDER / f"{name}.cu", 384, 227 * 1024, tuple(defines.items()), cluster=cluster, starts_early=True
    )
    out.plan.launch_cuda(kernel, programs, fields | {"programs": programs})


def _project(
    routing: Routing,
    rows: Rows,
    projections: Sequence[Projection],
    lows: Sequence[Array],
    epilogue: int,
    **given: Array | None,
) -> None:
    """Launch project.cu. `given` has those of its `_RESULTS` that the epilogue uses."""
    out: Array = given["out"]
    (ways, _, D), (P, N), transposed = rows.values.shape, out.shape, _transposed(projections)
    gathered = rows.sources is not None
    dense = [] if gathered else [rows.values[way : way + 1] for way in range(ways)]
    each: list[list[Any]] = [[*parts, None, None] for parts in (dense, projections, lows)]  # None for what is absent
    one, two = (_maps(each[0][i], each[1][i], each[2][i], transposed) for i in range(2))
    fields = {
        "one": one, "two": two, "projections": len(projections),
        "rank_one": projections[0].rank, "rank_two": sum(p.rank for p in projections[1:]), "N": N, "D": D, "P": P,
        "x": rows.values, "x_stride": rows.values.stride(1),
        "tokens": rows.sources, "pairs": routing.pairs, "weights": routing.weights,
        "bounds": routing.bounds, "tiles": routing.tiles, "tiles_used": routing.tiles_used, "tickets": routing.tickets,
        **dict.fromkeys(_RESULTS), **given,
    }  # fmt: skip
    tiles = routing.tiles.shape[0] * ceil_div(N, COLUMNS // 2 if epilogue == _ACTIVATE else COLUMNS)
    _launch("project", out, tiles, fields, _PAIR, GATHERED=int(gathered), TRANSPOSED=int(transposed), EPILOGUE=epilogue)


def project(
    routing: Routing,
    rows: Rows,
    projections: Sequence[Projection],
    lows: Sequence[Array],
    out: Array,
    kept: Array | None,
) -> None:
    """Do what `Grouped.project` does, from lows that are ready. `out` and `kept` are dense."""
    epilogue = _ACTIVATE if len(projections) > rows.values.shape[0] else _STORE
    gates, ups = (None, None) if kept is None else kept
    _project(routing, rows, projections, lows, epilogue, out=out, gates=gates, ups=ups)


def project_back(
    routing: Routing, dy: Rows, down: Projection, low: Array, gate_up: Array, d: Array, weighted: Array | None
) -> Array:
    """Take dy through the transposed down projection, and then do what `activation_back` does with no terms."""
    _, P, I = d.shape
    shares = d.new_empty((ceil_div(I, COLUMNS), P), dtype=torch.float32)
    d.plan.clear(shares)
    _project(
        routing, dy, [down], [low], _ACTIVATE_BACK,
        out=d[0], gates=gate_up[0], ups=gate_up[1], d_ups=d[1], weighted=weighted, shares=shares,
    )  # fmt: skip
    return shares


def outer(routing: Routing, x: Array, dense: Array, out: Array) -> None:
    """Fill out [E, x's channels, dense's channels], of which either it or its transpose is dense."""
    tokens_down = out.stride(2) == 1
    (E, M, N), (P, width) = (out if tokens_down else out.mT).shape, dense.shape
    fields = {
        "windows": TensorMap(dense, (P, SIDE, width), (dense.stride(0), dense.stride(0))),
        "E": E, "M": M, "N": N, "x": x, "x_stride": x.stride(0),
        "tokens": routing.tokens, "bounds": routing.bounds, "tickets": routing.tickets, "out": out,
    }  # fmt: skip
    tiles = E * ceil_div(M, ROWS) * ceil_div(N, COLUMNS)
    _launch("outer", out, tiles, fields, 1, GATHERED=1, TOKENS_DOWN=int(tokens_down))
