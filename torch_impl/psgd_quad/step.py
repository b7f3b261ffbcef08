"""The functional step, for a batch of parameters of one shape. It never waits for the device."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..launch import on_device_of
from .dense import update_dense
from .diagonal import update_diagonal
from .draws import Key
from .elementwise import blend, clip, scale_axis, shrink


class State(NamedTuple):
    """Dense tensors with the batch as their first axis."""

    momentum: Tensor  # [batch, *shape]
    Q: list[Tensor]  # for each axis longer than 1: [batch, n, n] or [batch, n]; for a scalar, [batch]
    L: list[Tensor]  # fp64 [batch] each


def _around(x: Tensor, factors: Sequence[Tensor], axis: int) -> Tensor:
    """x as [batch, outer, size of the axis, inner]."""
    sizes = [Q.shape[1] if Q.ndim > 1 else 1 for Q in factors]
    return x.view(len(x), math.prod(sizes[:axis]), sizes[axis], -1)


def precondition(x: Tensor, factors: Sequence[Tensor]) -> Tensor:
    """Q^T Q applied along every axis, as a new tensor."""
    y = x
    for axis, Q in enumerate(factors):
        y = _around(y, factors, axis)
        if Q.ndim < 3:
            y = scale_axis(y, Q)
        elif y.shape[3] == 1:
            y = torch.bmm(y[..., 0], torch.bmm(Q.mT, Q))
        else:  # One product for all outer indices: a broadcast would copy the factor for each.
            z = torch.bmm(torch.bmm(Q.mT, Q), y.transpose(1, 2).flatten(2))
            y = z.unflatten(2, (y.shape[1], y.shape[3])).transpose(1, 2).contiguous()
    return y.view(x.shape)


def _balance(factors: Sequence[Tensor]) -> None:
    tops = torch.stack([Q.abs().amax() for Q in factors]).double()
    for Q, gain in zip(factors, tops.log().mean().exp() / tops, strict=True):
        Q.copy_(Q.double() * gain)


def _fit(sample: Tensor, state: State, options: Mapping[str, Any], key: Key, balanced: Sequence[int]) -> None:
    y = precondition(sample, state.Q)
    unit = shrink(y)
    rates = float(options["betaL"]), float(options["lr_preconditioner"])
    for axis, (Q, L) in enumerate(zip(state.Q, state.L, strict=True)):
        if Q.ndim == 3:
            update_dense(_around(y, state.Q, axis), unit, Q, L, *rates, key, axis)
        else:
            update_diagonal(_around(y, state.Q, axis), unit, Q, L, *rates)
    for i in balanced:
        _balance([Q[i] for Q in state.Q])


def psgd_quad_step(
    grads: Tensor, state: State, options: Mapping[str, Any], b: float, key: Key, update: bool, balanced: Sequence[int]
) -> Tensor:
    """Advance `state` in place and return the clipped update U [batch, *shape]; the caller applies p -= lr U.

    `options` are `PSGDQuad`'s, b is this step's momentum factor, `update` says whether to fit the preconditioner, and
    `balanced` lists the members of the batch whose factors are then balanced.
    """
    first = options["update_preconditioner_first"]
    with on_device_of(state.momentum), torch.autocast(grads.device.type, enabled=False):
        sample = torch.empty_like(state.momentum) if update else None
        blend(grads, state.momentum, b, sample, float(options["damping"]), bool(options["whiten_grad"]), key)
        if sample is not None and first:
            _fit(sample, state, options, key, balanced)
        updates = precondition(state.momentum, state.Q)
        if sample is not None and not first:
            _fit(sample, state, options, key, balanced)
        clip(updates, *options["grad_clip_max_amps"])
    return updates
