"""One parameter's state: how it starts, and how one that was saved or edited is checked.

Each entry is a tensor of its own, and nothing else refers to it between steps. So it may be moved or replaced at will.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..meshes import by_mesh, local
from .collectives import Members

FORMAT_VERSION = 1
ParameterState = dict[str, Any]  # "step", an int, and the tensors that `tensor_names` lists


def _sizes(p: Tensor) -> list[int]:
    return [n for n in p.shape if n != 1]


def factor_count(p: Tensor) -> int:
    return max(1, len(_sizes(p)))


def factor_names(p: Tensor, kind: str) -> list[str]:
    """The state's keys for the factors, "Q", or for their bounds, "L"."""
    return [f"{kind}{axis}" for axis in range(factor_count(p))]


def tensor_names(p: Tensor) -> list[str]:
    return ["momentum", *factor_names(p, "Q"), *factor_names(p, "L")]


def initial_state(p: Tensor, scale: float | Tensor, max_size: float, max_skew: float) -> dict[str, Any]:
    state: dict[str, Any] = {"step": 0, "momentum": p.new_zeros(p.shape)}
    entry = scale ** (1 / factor_count(p))
    for axis in range(factor_count(p)):
        shape = _sizes(p)[axis : axis + 1]  # empty for a scalar
        Q = (p.new_ones(shape, dtype=torch.float64) * entry).to(p.dtype)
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


def moved_to(p: Tensor, name: str, x: Tensor) -> Tensor:
    return x.to(p.device, torch.float64 if name.startswith("L") else p.dtype)


def check_saved(p: Tensor, saved: Mapping[str, Any], position: int, source: str = "state_dict") -> None:
    wanted: dict[str, list[list[int]]] = {"momentum": [list(p.shape)]}
    for axis in range(factor_count(p)):
        shape = _sizes(p)[axis : axis + 1]
        wanted[f"Q{axis}"], wanted[f"L{axis}"] = [shape, shape * 2], [[]]
    if "step" not in saved:
        raise ValueError(f"{source}: parameter {position} has no 'step'")
    for name, shapes in wanted.items():
        x = saved.get(name)
        if not isinstance(x, Tensor) or list(x.shape) not in shapes:
            got = list(x.shape) if isinstance(x, Tensor) else x
            raise ValueError(f"{source}: expected {name} of parameter {position} with shape {shapes[0]}, got {got}")


def positions_on(p: Tensor, positions: Sequence[int]) -> Tensor:
    """A copy from pinned memory does not wait for the device."""
    on_host = torch.tensor(positions, dtype=torch.int32, device="cpu", pin_memory=p.is_cuda)
    return on_host.to(p.device, non_blocking=True)
