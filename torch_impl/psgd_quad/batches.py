"""From the parameters that have a gradient to the batches that the kernels step."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .draws import Key, balance_coin, update_coin
from .state import factor_count
from .step import State, psgd_quad_step


class Active(NamedTuple):
    """A parameter that has a gradient in this step."""

    position: int  # among the parameters of all groups
    p: Tensor
    grad: Tensor
    group: dict[str, Any]


def momentum_factor(x: Active, state: Mapping[str, Any]) -> float:
    return min(state["step"] / (state["step"] + 1), float(x.group["momentum"]))


def fits(group: Mapping[str, Any]) -> bool:
    """Whether this step fits the group's factors."""
    return update_coin(group["seed"], group["step"], group["preconditioner_update_probability"])


def alike(active: Sequence[Active], states: Mapping[Tensor, Mapping[str, Any]]) -> list[list[Active]]:
    found: dict[tuple[Any, ...], list[Active]] = defaultdict(list)
    for x in active:
        kinds = tuple(states[x.p][f"Q{axis}"].ndim for axis in range(factor_count(x.p)))
        found[momentum_factor(x, states[x.p]), id(x.group), x.p.shape, x.p.dtype, x.p.device, kinds].append(x)
    return list(found.values())


def run_batch(members: Sequence[Active], grads: Tensor, state: State, positions: Tensor, b: float) -> Tensor:
    """Advance `state` and return the updates. `grads` is the members' stack, and may be overwritten."""
    group = members[0].group
    seed, step = group["seed"], group["step"]
    balanced = [i for i, x in enumerate(members) if balance_coin(seed, step, x.position)]
    if group.get("maximize"):
        grads.neg_()
    return psgd_quad_step(grads, state, group, b, Key(seed, step, positions), fits(group), balanced)


def apply_updates(params: list[Tensor], updates: Sequence[Tensor], group: Mapping[str, Any]) -> None:
    lr = float(group["lr"])
    if group["weight_decay"]:
        torch._foreach_mul_(params, 1 - lr * float(group["weight_decay"]))
    torch._foreach_add_(params, list(updates), alpha=-lr)
