"""PSGD-QUAD in plain torch, as a stranger's optimizer: an opaque state, and draws from the global generator."""

import math

import torch


class EagerPSGD(torch.optim.Optimizer):
    """`fault` plants one mistake. `probes` other than 32 makes its draws impossible to match."""

    def __init__(self, params, lr=1e-3, momentum=0.95, *, fault=None, probes=32, **options):
        defaults = {
            "lr_preconditioner": 0.1, "preconditioner_init_scale": 1.0, "preconditioner_max_size": math.inf,
            "preconditioner_max_skew": 1.0, "betaL": 0.9, "damping": 1e-9, "grad_clip_max_amps": (2.0, 10.0),
            "preconditioner_update_probability": 1.0, "update_preconditioner_first": True, "whiten_grad": True,
            "weight_decay": 0.0,
        }  # fmt: skip
        super().__init__(params, defaults | options | {"lr": lr, "momentum": momentum})
        self.fault, self.probes, self.t, self.hidden = fault, probes, 0, {}

    def start(self, p, o):
        scale = o["preconditioner_init_scale"]
        if scale is None:
            scale = (max(x.grad.double().pow(4).mean().item() for x in o["params"]) + o["damping"] ** 4) ** -0.125
        sizes = [n for n in p.shape if n != 1]
        dense = [n <= o["preconditioner_max_size"] and n * n <= o["preconditioner_max_skew"] * p.numel() for n in sizes]
        Qs = [p.new_ones(n).diag() if d else p.new_ones(n) for n, d in zip(sizes, dense, strict=True)] or [
            p.new_ones(1)
        ]
        return p.new_zeros(sizes or [1]), [Q * scale ** (1 / len(Qs)) for Q in Qs], [0.0] * len(Qs)

    @staticmethod
    def apply(X, Qs):
        for axis, Q in enumerate(Qs):
            X = X.movedim(axis, -1)
            X = (X @ Q.T @ Q if Q.ndim == 2 else X * Q * Q).movedim(-1, axis)
        return X

    def bound(self, A):
        tiny = torch.finfo(A.dtype).tiny
        s = A.diagonal().max() + tiny
        A = A / s
        a, V = A[A.norm(dim=1).argmax()], torch.randn(self.probes, len(A), dtype=A.dtype, device=A.device)
        V = a + (V @ a).sign()[:, None] * V
        for _ in range(2):
            V = V @ A
            V = V / (V.norm(dim=1, keepdim=True) + tiny) @ A
        return s * V.norm(dim=1).max()

    def fit(self, X, Qs, Ls, o):
        Y = self.apply(X + (o["damping"] + torch.finfo(X.dtype).eps * X.abs()) * torch.randn_like(X), Qs)
        for axis, Q in enumerate(Qs):
            Z = Y.movedim(axis, 0).reshape(len(Q), -1)
            A, c = Z @ Z.T if Q.ndim == 2 else Z.square().sum(1), Z.shape[1]
            latest = float(self.bound(A) if Q.ndim == 2 else A.max()) + c
            Ls[axis] = max(o["betaL"] * Ls[axis] + (1 - o["betaL"]) * latest, latest)
            h = o["lr_preconditioner"] / (Ls[axis] * (1 if self.fault == "no half" else 2))
            if Q.ndim == 2:
                Q = Q - h * (A @ Q - c * Q)
                Q = Q - h * (Q @ A - c * Q)
                Qs[axis] = (Q + Q.T) / 2
            else:
                Qs[axis] = Q * (1 - h * (A - c)) ** 2
        if torch.rand([]) < 0.01:
            tops = [float(Q.abs().max()) for Q in Qs]
            Qs[:] = [Q * (math.prod(tops) ** (1 / len(Qs)) / top) for Q, top in zip(Qs, tops, strict=True)]

    @torch.no_grad()
    def step(self, closure=None):
        (o,) = self.param_groups
        update, first = torch.rand([]) < o["preconditioner_update_probability"], o["update_preconditioner_first"]
        t = self.t + (self.fault == "warm-up")
        b, lr = min(t / (t + 1), o["momentum"]), self.defaults["lr"] if self.fault == "deaf" else o["lr"]
        for p in o["params"]:
            if p not in self.hidden:
                self.hidden[p] = self.start(p, o)
            m, Qs, Ls = self.hidden[p]
            G = p.grad.reshape(m.shape)
            m.mul_(b).add_(G, alpha=1 - b)
            U = self.apply(m, Qs)
            if update:
                self.fit(G if o["whiten_grad"] else m, Qs, Ls, o)
                U = self.apply(m, Qs) if first else U
            max_rms, max_abs = o["grad_clip_max_amps"]
            U = U * (max_rms / U.double().square().mean().sqrt().clamp(min=max_rms).item())
            p.mul_(1 - lr * o["weight_decay"]).add_(U.clamp(-max_abs, max_abs).reshape(p.shape), alpha=-lr)
        self.t += 1
