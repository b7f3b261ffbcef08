"""One parameter's state: how it starts, how it joins a batch, and how a saved one is checked."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..meshes import by_mesh, group_of, local
from .step import State

FORMAT_VERSION = 1


def _sizes(p: Tensor) -> list[int]:
    return [n for n in p.shape if n != 1]


def factor_count(p: Tensor) -> int:
    return max(1, len(_sizes(p)))


def factor_names(p: Tensor, kind: str) -> list[str]:
    """The state's keys for the factors, "Q", or for their bounds, "L"."""
    return [f"{kind}{axis}" for axis in range(factor_count(p))]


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
        dist.all_reduce(sums := torch.stack([means[i] for i in positions]), group=group_of(mesh))
        for i, total in zip(positions, sums, strict=True):
            copies = (n for n, x in zip(mesh.shape, grads[i].placements, strict=True) if x.is_replicate())
            means[i] = total / math.prod(copies)
    return torch.stack([mean.to(means[0].device) for mean in means]).amax()


def moved_to(p: Tensor, name: str, x: Tensor) -> Tensor:
    return x.to(p.device, torch.float64 if name.startswith("L") else p.dtype)


def check_saved(p: Tensor, saved: Mapping[str, Any], position: int) -> None:
    wanted: dict[str, list[list[int]]] = {"momentum": [list(p.shape)]}
    for axis in range(factor_count(p)):
        shape = _sizes(p)[axis : axis + 1]
        wanted[f"Q{axis}"], wanted[f"L{axis}"] = [shape, shape * 2], [[]]
    if "step" not in saved:
        raise ValueError(f"state_dict: parameter {position} has no 'step'")
    for name, shapes in wanted.items():
        x = saved.get(name)
        if not isinstance(x, Tensor) or list(x.shape) not in shapes:
            got = list(x.shape) if isinstance(x, Tensor) else x
            raise ValueError(f"state_dict: expected {name} of parameter {position} with shape {shapes[0]}, got {got}")


class Batch(NamedTuple):
    """The stacked state of parameters that step together. Each parameter's own state holds views into it."""

    state: State
    positions: Tensor
    views: list[dict[str, Tensor]]

    def holds(self, states: Sequence[Mapping[str, Any]], p: Tensor) -> bool:
        """Whether these states still are its views. Loading, or the user, may have replaced them."""
        same_place = (self.state.momentum.device, self.state.momentum.dtype) == (p.device, p.dtype)
        pairs = zip(states, self.views, strict=True)
        return same_place and all(state[name] is x for state, views in pairs for name, x in views.items())


def positions_on(p: Tensor, positions: Sequence[int]) -> Tensor:
    """A copy from pinned memory does not wait for the device."""
    on_host = torch.tensor(positions, dtype=torch.int32, device="cpu", pin_memory=p.is_cuda)
    return on_host.to(p.device, non_blocking=True)


def stack(states: Sequence[dict[str, Any]], positions: Sequence[int], p: Tensor) -> Batch:
    """Stack the states of parameters like p, and point each state at its part."""
    Qs, Ls = factor_names(p, "Q"), factor_names(p, "L")
    stacked = {
        name: torch.stack([moved_to(p, name, state[name]) for state in states]).contiguous()
        for name in ("momentum", *Qs, *Ls)
    }
    views = [{name: x[i] for name, x in stacked.items()} for i in range(len(states))]
    for state, own in zip(states, views, strict=True):
        state.update(own)
    state_ = State(stacked["momentum"], [stacked[name] for name in Qs], [stacked[name] for name in Ls])
    return Batch(state_, positions_on(p, positions), views)
