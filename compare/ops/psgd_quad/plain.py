"""PSGD-QUAD in plain torch, one parameter at a time: the benchmark's baseline. It never waits for the GPU."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Options = dict[str, Any]
_DEFAULTS = {
    "lr_preconditioner": 0.1, "preconditioner_init_scale": 1.0, "preconditioner_max_size": math.inf,
    "preconditioner_max_skew": 1.0, "betaL": 0.9, "damping": 1e-9, "grad_clip_max_amps": (2.0, 10.0),
    "preconditioner_update_probability": 1.0, "update_preconditioner_first": True, "whiten_grad": True,
    "weight_decay": 0.0,
}  # fmt: skip


def _start(p: Tensor, o: Options) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    scale = o["preconditioner_init_scale"]
    if scale is None:
        scale = (
            torch.stack([x.grad.double().pow(4).mean() for x in o["params"]]).max().item() + o["damping"] ** 4
        ) ** -0.125
    sizes = [n for n in p.shape if n != 1]
    dense = [n <= o["preconditioner_max_size"] and n * n <= o["preconditioner_max_skew"] * p.numel() for n in sizes]
    Qs = [p.new_ones(n).diag() if d else p.new_ones(n) for n, d in zip(sizes, dense, strict=True)] or [p.new_ones(1)]
    Ls = [p.new_zeros((), dtype=torch.float32) for _ in Qs]
    return p.new_zeros(sizes or [1]), [Q * scale ** (1 / len(Qs)) for Q in Qs], Ls


def _apply(X: Tensor, Qs: Sequence[Tensor]) -> Tensor:
    for axis, Q in enumerate(Qs):
        X = X.movedim(axis, -1)
        X = (X @ Q.T @ Q if Q.ndim == 2 else X * Q * Q).movedim(-1, axis)
    return X


def _bound(A: Tensor, probes: int) -> Tensor:
    tiny = torch.finfo(A.dtype).tiny
    s = A.diagonal().max() + tiny
    A = A / s
    a, V = A[A.norm(dim=1).argmax()[None]], torch.randn(probes, len(A), dtype=A.dtype, device=A.device)
    V = a + (V @ a.T).sign() * V
    for _ in range(2):
        V = V @ A
        V = V / (V.norm(dim=1, keepdim=True) + tiny) @ A
    return s * V.norm(dim=1).max()


class EagerPSGD(torch.optim.Optimizer):
    """It takes `PSGDQuad`'s options, draws from the global generator, and cannot be saved."""

    def __init__(
        self, params: Sequence[Tensor], lr: float = 1e-3, momentum: float = 0.95, *, probes: int = 32, **options: Any
    ) -> None:
        self.probes, self.t, self._idle = probes, 0, Counter[Tensor]()  # the steps that each parameter has missed
        super().__init__(params, _DEFAULTS | options | {"lr": lr, "momentum": momentum})
        self._hidden: dict[Tensor, tuple[Tensor, list[Tensor], list[Tensor]]] = {}

    def _fit(self, X: Tensor, Qs: list[Tensor], Ls: list[Tensor], o: Options) -> None:
        Y = _apply(X + (o["damping"] + torch.finfo(X.dtype).eps * X.abs()) * torch.randn_like(X), Qs)
        for axis, Q in enumerate(Qs):
            Z = Y.movedim(axis, 0).reshape(len(Q), -1)
            A, c = Z @ Z.T if Q.ndim == 2 else Z.square().sum(1), Z.shape[1]
            latest = (_bound(A, self.probes) if Q.ndim == 2 else A.max()).float() + c
            Ls[axis] = torch.maximum(o["betaL"] * Ls[axis] + (1 - o["betaL"]) * latest, latest)
            h = o["lr_preconditioner"] / 2 / Ls[axis]
            if Q.ndim == 2:
                Q = Q - h * (A @ Q - c * Q)
                Q = Q - h * (Q @ A - c * Q)
                Qs[axis] = (Q + Q.T) / 2
            else:
                Qs[axis] = Q * (1 - h * (A - c)) ** 2
        if torch.rand([]) < 0.01:
            tops = torch.stack([Q.abs().max() for Q in Qs]).double()
            Qs[:] = [Q * gain for Q, gain in zip(Qs, tops.log().mean().exp() / tops, strict=True)]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        update = bool(torch.rand([]) < self.param_groups[0]["preconditioner_update_probability"])
        for p, o in ((p, each) for each in self.param_groups for p in each["params"] if p.grad is not None):
            t, first = self.t - self._idle[p], o["update_preconditioner_first"]
            b, (max_rms, max_abs) = min(t / (t + 1), o["momentum"]), o["grad_clip_max_amps"]
            if p not in self._hidden:
                self._hidden[p] = _start(p, o)
            m, Qs, Ls = self._hidden[p]
            G = p.grad.reshape(m.shape)
            m.mul_(b).add_(G, alpha=1 - b)
            earlier = list(Qs)
            if update:
                self._fit(G if o["whiten_grad"] else m, Qs, Ls, o)
            U = _apply(m, Qs if first else earlier)
            limit = max_rms * math.sqrt(U.numel())
            U = U * (limit / torch.linalg.vector_norm(U, dtype=torch.float64).clamp(min=limit))
            if o["weight_decay"]:
                p.mul_(1 - o["lr"] * o["weight_decay"])
            p.add_(U.clamp(-max_abs, max_abs).reshape(p.shape), alpha=-o["lr"])
        self.t += 1
        self._idle.update(p for o in self.param_groups for p in o["params"] if p.grad is None)

    def add_param_group(self, param_group: Options) -> None:
        super().add_param_group(param_group)
        self._idle.update(dict.fromkeys(param_group["params"], self.t))
