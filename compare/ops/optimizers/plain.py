"""The optimizers in plain torch, from their documented algorithms. The judge must not fail them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ...declare.optimizer import Options

State = dict[str, Tensor]


def _running_mean(state: State, name: str, beta: float, x: Tensor) -> Tensor:
    """Update the mean that the state has under this name, which starts at zero, and return it."""
    state[name] = beta * state.get(name, 0) + (1 - beta) * x
    return state[name]


class _Plain(torch.optim.Optimizer):
    """It computes in fp32, and rounds the parameter and its state once in a step."""

    def direction(self, grad: Tensor, param: Tensor, state: State, step: int, group: Options) -> Tensor:
        """Update the state, and return the direction of descent. Steps are counted from 1."""
        raise NotImplementedError

    def working_dtype(self, param: Tensor) -> torch.dtype:
        return torch.float32

    def _step_one(self, param: Tensor, grad: Tensor, group: Options) -> None:
        stored, dtype = self.state[param], self.working_dtype(param)
        stored["step"] = stored.get("step", 0) + 1
        state = {name: x.to(dtype) for name, x in stored.items() if name != "step"}
        grad = (-grad if group.get("maximize") else grad).to(dtype)
        direction = self.direction(grad, param, state, stored["step"], group)
        stored.update({name: x.to(param.dtype) for name, x in state.items()})
        param.copy_(param.to(dtype) * (1 - group["lr"] * group["weight_decay"]) - group["lr"] * direction.to(dtype))

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self._step_one(param, param.grad, group)


class AdamW(_Plain):
    """AdamW, with the options of `torch.optim.AdamW`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        maximize: bool = False,
    ) -> None:
        options = {"betas": betas, "eps": eps, "amsgrad": amsgrad, "maximize": maximize}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay} | options)

    def direction(self, grad: Tensor, param: Tensor, state: State, step: int, group: Options) -> Tensor:
        b1, b2 = group["betas"]
        m = _running_mean(state, "m", b1, grad)
        v = state["v"] = b2 * state.get("v", 0) + (1 - b2) * grad * grad
        if group["amsgrad"]:
            v = state["most"] = torch.maximum(state.get("most", v), v)
        return m / (1 - b1**step) / ((v / (1 - b2**step)).sqrt() + group["eps"])


class Lion(_Plain):
    """Lion, which steps by the sign of a blend of the momentum and the gradient."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def direction(self, grad: Tensor, param: Tensor, state: State, step: int, group: Options) -> Tensor:
        b1, b2 = group["betas"]
        blend = b1 * state.get("m", 0) + (1 - b1) * grad
        _running_mean(state, "m", b2, grad)
        return blend.sign()


class EagerLion(Lion):
    """It computes in the parameter's dtype."""

    def working_dtype(self, param: Tensor) -> torch.dtype:
        return param.dtype


class Muon(_Plain):
    """Muon, with the options of `torch.optim.Muon`. Its momentum is a sum, and it adds eps to the norm."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        options = {"momentum": momentum, "nesterov": nesterov, "ns_coefficients": ns_coefficients, "eps": eps}
        options |= {"lr": lr, "weight_decay": weight_decay, "ns_steps": ns_steps}
        super().__init__(params, options | {"adjust_lr_fn": adjust_lr_fn})

    def direction(self, grad: Tensor, param: Tensor, state: State, step: int, group: Options) -> Tensor:
        rows, columns = grad.shape
        a, b, c = group["ns_coefficients"]
        B = state["B"] = group["momentum"] * state.get("B", 0) + grad
        X = grad + group["momentum"] * B if group["nesterov"] else B
        X = (X.T if rows > columns else X).bfloat16()
        X = X / (X.norm() + group["eps"])
        for _ in range(group["ns_steps"]):
            A = X @ X.T
            X = a * X + (b * A + c * A @ A) @ X
        if group["adjust_lr_fn"] == "match_rms_adamw":
            gain = 0.2 * max(rows, columns) ** 0.5
        else:
            gain = max(1, rows / columns) ** 0.5
        return (X.T if rows > columns else X) * gain


class Adafactor(_Plain):
    """Adafactor, with the options of `torch.optim.Adafactor`. Its factors are sums."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0,
        maximize: bool = False,
    ) -> None:
        options = {"beta2_decay": beta2_decay, "eps": eps, "d": d, "maximize": maximize}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay} | options)

    def direction(self, grad: Tensor, param: Tensor, state: State, step: int, group: Options) -> Tensor:
        beta = 1 - step ** group["beta2_decay"]
        floor = group["eps"][0] or torch.finfo(param.dtype).eps
        squares = grad * grad
        if grad.ndim > 1:
            R = _running_mean(state, "R", beta, squares.sum(-1, keepdim=True))
            C = _running_mean(state, "C", beta, squares.sum(-2, keepdim=True))
            V = R * C / R.sum(-2, keepdim=True).clamp(min=floor)
        else:
            V = _running_mean(state, "V", beta, squares)
        U = grad / V.sqrt().clamp(min=floor)
        U = U / (U.square().mean().sqrt() / group["d"]).clamp(min=1)
        scale = param.float().square().mean().sqrt().clamp(min=group["eps"][1])
        return U * scale / max(1, group["lr"] * step**0.5)
