"""PSGD-QUAD in plain torch, one parameter at a time: the benchmark's baseline. It never waits for the GPU."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ...declare.optimizer import Options
from .reference import reference

_DEFAULTS = {
    name: argument.default
    for name, argument in inspect.signature(reference).parameters.items()
    if argument.kind is argument.POSITIONAL_OR_KEYWORD
}
_BALANCE_PROBABILITY = 0.01


class _State(NamedTuple):
    momentum: Tensor
    Qs: list[Tensor]
    Ls: list[Tensor]


def _start(param: Tensor, group: Options) -> _State:
    scale = group["preconditioner_init_scale"]
    if scale is None:
        moment = torch.stack([p.grad.double().pow(4).mean() for p in group["params"]]).max().item()
        scale = (moment + group["damping"] ** 4) ** -0.125
    sizes = [n for n in param.shape if n != 1]
    Qs, dtype = [], group["preconditioner_dtype"] or param.dtype
    for n in sizes:
        is_dense = n <= group["preconditioner_max_size"] and n * n <= group["preconditioner_max_skew"] * param.numel()
        Qs.append(param.new_ones(n).diag() if is_dense else param.new_ones(n))
    Qs = Qs or [param.new_ones(1)]
    Ls = [param.new_zeros((), dtype=torch.float32) for _ in Qs]
    return _State(param.new_zeros(sizes or [1]), [Q.to(dtype) * scale ** (1 / len(Qs)) for Q in Qs], Ls)


def _precondition(X: Tensor, Qs: Sequence[Tensor]) -> Tensor:
    for axis, Q in enumerate(Qs):
        X = X.movedim(axis, -1).to(Q.dtype)
        X = (X @ Q.T @ Q if Q.ndim == 2 else X * Q * Q).movedim(-1, axis)
    return X


def _norm_bound(A: Tensor, probes: int) -> Tensor:
    tiny = torch.finfo(A.dtype).tiny
    scale = A.diagonal().max() + tiny
    A = A / scale
    longest_row = A[A.norm(dim=1).argmax()[None]]
    V = torch.randn(probes, len(A), dtype=A.dtype, device=A.device)
    V = longest_row + (V @ longest_row.T).sign() * V
    for _ in range(2):
        V = V @ A
        V = V / (V.norm(dim=1, keepdim=True) + tiny) @ A
    return scale * V.norm(dim=1).max()


def _fit(sample: Tensor, state: _State, group: Options, probes: int) -> None:
    """Update the state's factors and their bounds in place."""
    _, Qs, Ls = state
    damping = group["damping"] + torch.finfo(Qs[0].dtype).eps * sample.abs()
    Y = _precondition(sample + damping * torch.randn_like(sample), Qs)
    for axis, Q in enumerate(Qs):
        Z = Y.movedim(axis, 0).reshape(len(Q), -1)
        A, c = Z @ Z.T if Q.ndim == 2 else Z.square().sum(1), Z.shape[1]
        latest = (_norm_bound(A, probes) if Q.ndim == 2 else A.max()).float() + c
        Ls[axis] = torch.maximum(group["betaL"] * Ls[axis] + (1 - group["betaL"]) * latest, latest)
        h = group["lr_preconditioner"] / 2 / Ls[axis]
        if Q.ndim == 2:
            Q = Q - h * (A @ Q - c * Q)
            Q = Q - h * (Q @ A - c * Q)
            Qs[axis] = (Q + Q.T) / 2
        else:
            Qs[axis] = Q * (1 - h * (A - c)) ** 2
    if torch.rand([]) < _BALANCE_PROBABILITY:
        largest = torch.stack([Q.abs().max() for Q in Qs]).double()
        Qs[:] = [Q * gain for Q, gain in zip(Qs, largest.log().mean().exp() / largest, strict=True)]


def _clipped(U: Tensor, max_rms: float, max_abs: float) -> Tensor:
    limit = max_rms * math.sqrt(U.numel())
    U = U * (limit / torch.linalg.vector_norm(U, dtype=torch.float64).clamp(min=limit))
    return U.clamp(-max_abs, max_abs)


class EagerPSGD(torch.optim.Optimizer):
    """It takes `PSGDQuad`'s options, and draws from the global generator. It hides its state, so cannot be saved."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, momentum: float = 0.95, *, probes: int = 32, **options: object
    ) -> None:
        self.probes, self.steps_taken = probes, 0
        self._steps_missed = Counter[Tensor]()
        self._states: dict[Tensor, _State] = {}
        super().__init__(params, _DEFAULTS | options | {"lr": lr, "momentum": momentum})

    def _step_one(self, param: Tensor, grad: Tensor, group: Options, fits: bool) -> None:
        if param not in self._states:
            self._states[param] = _start(param, group)
        state, step = self._states[param], self.steps_taken - self._steps_missed[param]
        G, beta = grad.reshape(state.momentum.shape), min(step / (step + 1), group["momentum"])
        state.momentum.mul_(beta).add_(G, alpha=1 - beta)
        earlier = list(state.Qs)
        if fits:
            _fit(G if group["whiten_grad"] else state.momentum, state, group, self.probes)
        U = _precondition(state.momentum, state.Qs if group["update_preconditioner_first"] else earlier)
        if group["weight_decay"]:
            param.mul_(1 - group["lr"] * group["weight_decay"])
        param.add_(_clipped(U, *group["grad_clip_max_amps"]).reshape(param.shape), alpha=-group["lr"])

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        fits = bool(torch.rand([]) < self.param_groups[0]["preconditioner_update_probability"])
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    self._steps_missed[param] += 1
                else:
                    self._step_one(param, param.grad, group, fits)
        self.steps_taken += 1

    def add_param_group(self, param_group: Options) -> None:
        super().add_param_group(param_group)
        self._steps_missed.update(dict.fromkeys(param_group["params"], self.steps_taken))
