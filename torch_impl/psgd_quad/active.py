"""From a parameter that has a gradient, with its group and its state, to what the kernels are told about it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import interpreter
from ..launch import dot_precision
from .draws import balance_coin, update_coin
from .program import Form
from .state import Group, ParameterState, factor_dtype, factor_names, factor_sizes
from .table import Settings


class Active(NamedTuple):
    """A parameter that has a gradient in this step."""

    position: int  # among the parameters of all groups
    p: Tensor
    grad: Tensor
    group: Group


def momentum_factor(step: int, group: Group) -> float:
    return min(step / (step + 1), float(group["momentum"]))


def fits(group: Group) -> bool:
    """Whether this step fits the group's factors."""
    return update_coin(group["seed"], group["step"], float(group["preconditioner_update_probability"]))


def allows_tf32() -> bool:
    return dot_precision(torch.float32) == "tf32"


def form_of(x: Active, state: ParameterState) -> Form:
    return Form(
        sizes=tuple(factor_sizes(x.p)) or (1,),
        dense=tuple(state[name].ndim == 2 for name in factor_names(x.p, "Q")),
        dtype=x.p.dtype,
        grad_dtype=x.grad.dtype,
        factor_dtype=factor_dtype(x.p, x.group),
        tf32=allows_tf32(),
        fit=fits(x.group),
        fit_first=bool(x.group["update_preconditioner_first"]),
        whiten_grad=bool(x.group["whiten_grad"]),
        device=torch.device("cpu") if interpreter.is_active() else x.p.device,
    )


def settings_of(position: int, step: int, group: Group) -> Settings:
    """Return the record of the parameter at this position, which has taken `step` steps."""
    lr, (max_rms, max_abs) = float(group["lr"]), group["grad_clip_max_amps"]
    return Settings(
        position=position,
        seed=group["seed"],
        step=group["step"],
        old_share=momentum_factor(step, group),
        sign=-1.0 if group.get("maximize") else 1.0,
        damping=float(group["damping"]),
        betaL=float(group["betaL"]),
        lr_preconditioner=float(group["lr_preconditioner"]),
        max_rms=float(max_rms),
        max_abs=float(max_abs),
        kept_share=1 - lr * float(group["weight_decay"]),
        lr=lr,
    )


def balances(x: Active) -> bool:
    """Whether this step balances the parameter's factors."""
    return balance_coin(x.group["seed"], x.group["step"], x.position) and fits(x.group)


def balance(factors: Sequence[Tensor]) -> None:
    """Rescale the factors to one largest entry. Their product stays as it is, so this may follow the update."""
    tops = torch.stack([torch.linalg.vector_norm(Q, torch.inf) for Q in factors]).double()
    for Q, gain in zip(factors, tops.log().mean().exp() / tops, strict=True):
        Q.copy_(Q.float() * gain)
