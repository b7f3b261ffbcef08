"""One parameter's state: how it starts, and how one that was saved or edited is checked.

Each entry is a tensor of its own, and nothing else refers to it between steps. So it may be moved or replaced at will.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..meshes import by_mesh, local
from .collectives import Members

FORMAT_VERSION = 1
Group = dict[str, Any]  # as in `param_groups`
ParameterState = dict[str, Any]  # "step", an int, and the tensors that `tensor_names` lists


def factor_sizes(p: Tensor) -> list[int]:
    """Return the sizes of the axes that have a factor of their own. A scalar has none, and one factor."""
    return [n for n in p.shape if n != 1]


def factor_count(p: Tensor) -> int:
    return max(1, len(p.shape) - p.shape.count(1))


def factor_dtype(p: Tensor, group: Group) -> torch.dtype:
    return group.get("preconditioner_dtype") or p.dtype


def factor_names(p: Tensor, kind: str) -> list[str]:
    """Return the state's keys for the factors, "Q", or for their bounds, "L"."""
    return [f"{kind}{axis}" for axis in range(factor_count(p))]


@functools.cache
def _tensor_names(factors: int) -> tuple[str, ...]:
    return "momentum", *(f"{kind}{axis}" for kind in "QL" for axis in range(factors))


def tensor_names(p: Tensor) -> tuple[str, ...]:
    return _tensor_names(factor_count(p))


def initial_state(
    p: Tensor, scale: float | Tensor, max_size: float, max_skew: float, dtype: torch.dtype | None = None
) -> ParameterState:
    """Return a fresh state. Its factors have `dtype`, or else the parameter's."""
    state: ParameterState = {"step": 0, "momentum": p.new_zeros(p.shape)}
    entry = scale ** (1 / factor_count(p))
    for axis in range(factor_count(p)):
        shape = factor_sizes(p)[axis : axis + 1]  # empty for a scalar
        Q = (p.new_ones(shape, dtype=torch.float64) * entry).to(dtype or p.dtype)
        dense = bool(shape) and shape[0] <= max_size and shape[0] ** 2 <= max_skew * p.numel()
        state[f"Q{axis}"], state[f"L{axis}"] = Q.diag() if dense else Q, p.new_zeros((), dtype=torch.float64)
    return state


def fourth_moment(grads: Sequence[Any]) -> Tensor:
    """The largest mean(G^4) of a whole gradient, in fp64, where the fourth power of any fp32 value fits."""
    means = [local(G).double().pow(4).sum() / G.numel() for G in grads]
    for mesh, positions in by_mesh(grads).items():
        Members(mesh).all_reduce(sums := torch.stack([means[i] for i in positions]))
        for i, total in zip(positions, sums, strict=True):
            copies = (n for n, x in zip(mesh.shape, grads[i].placements, strict=True) if x.is_replicate())
            means[i] = total / math.prod(copies)
    return torch.stack([mean.to(means[0].device) for mean in means]).amax()


def entry_dtype(p: Tensor, group: Group, name: str) -> torch.dtype:
    if name == "momentum":
        return p.dtype
    return factor_dtype(p, group) if name.startswith("Q") else torch.float64


def check_saved(p: Tensor, saved: Mapping[str, Any], position: int, source: str = "state_dict") -> None:
    wanted: dict[str, list[list[int]]] = {"momentum": [list(p.shape)]}
    for axis in range(factor_count(p)):
        shape = factor_sizes(p)[axis : axis + 1]
        wanted[f"Q{axis}"], wanted[f"L{axis}"] = [shape, shape * 2], [[]]
    if "step" not in saved:
        raise ValueError(f"{source}: parameter {position} has no 'step'")
    for name, shapes in wanted.items():
        x = saved.get(name)
        if not isinstance(x, Tensor) or list(x.shape) not in shapes:
            got = list(x.shape) if isinstance(x, Tensor) else x
            raise ValueError(f"{source}: expected {name} of parameter {position} with shape {shapes[0]}, got {got}")
