"""The optimizers in plain torch, from their documented algorithms. The gate must not fail them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

State = dict[str, Any]


class _Plain(torch.optim.Optimizer):
    """It computes in fp32, and rounds the parameter and its state once in a step."""

    def direction(self, g: Tensor, p: Tensor, state: State, t: int, o: State) -> Tensor:
        raise NotImplementedError

    def working_dtype(self, p: Tensor) -> torch.dtype:
        return torch.float32

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for o in self.param_groups:
            for p in (p for p in o["params"] if p.grad is not None):
                kept, dtype = self.state[p], self.working_dtype(p)
                kept["step"], g = kept.get("step", 0) + 1, p.grad.to(dtype)
                state = {name: x.to(dtype) for name, x in kept.items() if name != "step"}
                u = self.direction(-g if o.get("maximize") else g, p, state, kept["step"], o)
                kept.update({name: x.to(p.dtype) for name, x in state.items()})
                p.copy_(p.to(dtype) * (1 - o["lr"] * o["weight_decay"]) - o["lr"] * u.to(dtype))


class AdamW(_Plain):
    def __init__(
        self, params: Iterable[Any], lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 1e-2, amsgrad: bool = False, maximize: bool = False,
    ) -> None:  # fmt: skip
        options = {"betas": betas, "eps": eps, "amsgrad": amsgrad, "maximize": maximize}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay} | options)

    def direction(self, g: Tensor, p: Tensor, state: State, t: int, o: State) -> Tensor:
        b1, b2 = o["betas"]
        m = state["m"] = b1 * state.get("m", 0) + (1 - b1) * g
        v = state["v"] = b2 * state.get("v", 0) + (1 - b2) * g * g
        if o["amsgrad"]:
            v = state["most"] = torch.maximum(state.get("most", v), v)
        return m / (1 - b1**t) / ((v / (1 - b2**t)).sqrt() + o["eps"])


class Lion(_Plain):
    def __init__(
        self, params: Iterable[Any], lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def direction(self, g: Tensor, p: Tensor, state: State, t: int, o: State) -> Tensor:
        (b1, b2), m = o["betas"], state.get("m", 0)
        state["m"] = b2 * m + (1 - b2) * g
        return (b1 * m + (1 - b1) * g).sign()


class EagerLion(Lion):
    """It computes in the parameter's dtype."""

    def working_dtype(self, p: Tensor) -> torch.dtype:
        return p.dtype


class Muon(_Plain):
    def __init__(
        self, params: Iterable[Any], lr: float = 1e-3, weight_decay: float = 0.1, momentum: float = 0.95,
        nesterov: bool = True, ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7, ns_steps: int = 5, adjust_lr_fn: str | None = None,
    ) -> None:  # fmt: skip
        options = {"momentum": momentum, "nesterov": nesterov, "ns_coefficients": ns_coefficients, "eps": eps}
        options |= {"lr": lr, "weight_decay": weight_decay, "ns_steps": ns_steps}
        super().__init__(params, options | {"adjust_lr_fn": adjust_lr_fn})

    def direction(self, g: Tensor, p: Tensor, state: State, t: int, o: State) -> Tensor:
        B = state["B"] = o["momentum"] * state.get("B", 0) + g
        X, (a, b, c), (rows, columns) = (g + o["momentum"] * B if o["nesterov"] else B), o["ns_coefficients"], g.shape
        X = (X.T if rows > columns else X).bfloat16()
        X = X / (X.norm() + o["eps"])
        for _ in range(o["ns_steps"]):
            A = X @ X.T
            X = a * X + (b * A + c * A @ A) @ X
        by_rms = o["adjust_lr_fn"] == "match_rms_adamw"
        return (X.T if rows > columns else X) * (0.2 * max(g.shape) ** 0.5 if by_rms else max(1, rows / columns) ** 0.5)


class Adafactor(_Plain):
    def __init__(
        self, params: Iterable[Any], lr: float = 1e-2, beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3), d: float = 1.0, weight_decay: float = 0, maximize: bool = False,
    ) -> None:  # fmt: skip
        options = {"beta2_decay": beta2_decay, "eps": eps, "d": d, "maximize": maximize}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay} | options)

    def direction(self, g: Tensor, p: Tensor, state: State, t: int, o: State) -> Tensor:
        beta, floor = 1 - t ** o["beta2_decay"], o["eps"][0] or torch.finfo(p.dtype).eps

        def average(name: str, x: Tensor) -> Tensor:
            state[name] = beta * state.get(name, 0) + (1 - beta) * x
            return state[name]

        if g.ndim > 1:
            R, C = average("R", (g * g).sum(-1, keepdim=True)), average("C", (g * g).sum(-2, keepdim=True))
            V = R * C / R.sum(-2, keepdim=True).clamp(min=floor)
        else:
            V = average("V", g * g)
        U = g / V.sqrt().clamp(min=floor)
        U = U / (U.square().mean().sqrt() / o["d"]).clamp(min=1)
        return U * p.float().square().mean().sqrt().clamp(min=o["eps"][1]) / max(1, o["lr"] * t**0.5)
