"""Ops as other ops. Nearly all come from torch. Those here have none there, or one that is wrong for a truth."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload

aten = torch.ops.aten


def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(x.device, x.dtype).expand(x.shape)


def _fill(x: Tensor, value: Tensor | float) -> Tensor:
    return _copy(x, value) if isinstance(value, Tensor) else torch.full_like(x, value)


def _scattering_into(view: OpOverload) -> Callable[..., Tensor]:
    def scattered(x: Tensor, source: Tensor, *where: object) -> Tensor:
        view(copy := x.clone(), *where).copy_(source)
        return copy

    return scattered


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    places = mask.expand(x.shape).nonzero().unbind(1)
    return x.index_put(places, source.flatten()[: len(places[0])])


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    product = a.float() @ b.float() * scale_a * scale_b
    return (product if bias is None else product + bias).to(out_dtype or a.dtype)


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None, *unused: object) -> Tensor:
    if offs is None or (a.ndim, b.ndim) != (2, 3):
        return NotImplemented
    *groups, rest = a.tensor_split(offs.tolist())
    return torch.cat([*map(torch.mm, groups, b), rest.new_zeros(len(rest), b.shape[2])])


def _searchsorted(
    edges: Tensor,
    x: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """As comparisons, it has near ties. People write quantisers with it."""
    if sorter is not None or edges.ndim > 1 or not (isinstance(x, Tensor) and x.is_floating_point()):
        return NotImplemented
    return torch.bucketize(x, edges, out_int32=out_int32, right=right or side == "right")


def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    found = (each.narrow(dim, k - 1, 1) for each in x.sort(dim))
    return tuple(each if keepdim else each.squeeze(dim) for each in found)


def _median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | tuple[Tensor, ...]:
    if dim is None:
        return _kth(x.flatten(), (x.numel() + 1) // 2)[0]
    return _kth(x, (x.shape[dim] + 1) // 2, dim, keepdim)


def _with_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    admit, forget, candidate, show = (_with_bias(of_input, input_bias) + _with_bias(of_hidden, hidden_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Tensor:
    inputs, hiddens = _with_bias(of_input, input_bias).chunk(3, 1), _with_bias(of_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    return candidate + keep * (hidden - candidate)


def _for_each(name: str) -> Callable[..., list[Tensor]]:
    def each(*args: Any, **kwargs: Any) -> list[Tensor]:
        columns = [x if isinstance(x, Sequence) else [x] * len(args[0]) for x in args]
        if name in ("addcmul", "addcdiv") and len(args) == 4:
            return [getattr(aten, name)(*row[:3], value=row[3]) for row in zip(*columns, strict=True)]
        return [getattr(aten, name)(*row, **kwargs) for row in zip(*columns, strict=True)]

    return each


OWN: dict[str, Callable[..., Any]] = {
    "copy": _copy,
    "fill": _fill,
    "zero": torch.zeros_like,
    "slice_scatter": _scattering_into(aten.slice.Tensor),
    "select_scatter": _scattering_into(aten.select.int),
    "diagonal_scatter": _scattering_into(aten.diagonal.default),
    "masked_scatter": _masked_scatter,
    "masked_select": lambda x, mask: aten.index(x.expand(torch.broadcast_shapes(x.shape, mask.shape)), [mask]),
    "_unsafe_index": aten.index,
    "_unsafe_index_put": aten.index_put,
    "_index_put_impl": lambda x, indices, values, accumulate=False, unsafe=False: aten.index_put(
        x, indices, values, accumulate
    ),
    "searchsorted": _searchsorted,
    "kthvalue": _kth,
    "median": _median,
    "_cdist_forward": lambda a, b, p, mode: torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], p, -1),
    "_scaled_mm": _scaled_mm,
    "_grouped_mm": _grouped_mm,
    "_thnn_fused_lstm_cell": _lstm_cell,  # torch's recurrent layers call these two on a GPU alone.
    "_thnn_fused_gru_cell": _gru_cell,
}


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """Return a function that computes the op from others. It may return NotImplemented."""
    name = op.overloadpacket.__name__
    if op.namespace == "prims":
        return op.impl_aten  # type: ignore[attr-defined]
    if op.namespace == "aten" and name in OWN:
        return OWN[name]
    if name.startswith("_foreach_") and hasattr(aten, name.removeprefix("_foreach_")):
        return _for_each(name.removeprefix("_foreach_"))
    return decomposition_table.get(op) or op.decompose
