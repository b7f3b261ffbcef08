"""Optimizers that couple their parameters, or that need more than a bare `step()`."""

import torch

MAX_NORM = 20.0  # The generated gradients swing to both sides of this.


class ClippedAdam(torch.optim.Adam):
    def __init__(self, params, lr, fault=None):
        super().__init__(params, lr)
        self.fault, self.steps = fault, 0

    def step(self):
        self.steps += 1
        groups = [group["params"] for group in self.param_groups]
        params = [p for group in groups for p in group]
        together = {"each tensor": [[p] for p in params], "each group": groups, "skips the vector": [params[::2]]}
        for some in together.get(self.fault, [params]):
            torch.nn.utils.clip_grad_norm_(some, MAX_NORM)
        if self.fault == "counts twice":
            for p in params:
                if p.grad is None and self.state[p]:
                    self.state[p]["step"] += 2
        super().step()


class Prodigy(torch.optim.Optimizer):
    """From the paper (arXiv 2306.06101), with the bias correction. It skips a step that gives it nothing to go on."""

    def __init__(self, params, lr, gain=1.0):
        super().__init__(params, {"lr": lr, "d": 0.01, "r": 0.0, "t": 0})
        self.gain = gain

    @torch.no_grad()
    def step(self):
        shared = self.param_groups[0]
        shared["t"] += 1
        d, t, b3 = shared["d"], shared["t"], 0.999**0.5
        rate = d * shared["lr"] * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t)
        params = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        shared["r"], total = b3 * shared["r"], 0.0
        for p in params:
            state = self.state[p]
            if not state:
                state.update({name: torch.zeros_like(p) for name in "mvs"}, start=p.clone())
            shared["r"] += d * rate * float((p.grad * (state["start"] - p)).sum())
            state["m"].lerp_(d * p.grad, 0.1)
            state["v"].lerp_((d * p.grad) ** 2, 0.001)
            total += float(state["s"].mul_(b3).add_(p.grad, alpha=d * rate).abs().sum())
        if total:
            shared["d"] = max(d, self.gain * shared["r"] / total)
            for p in params:
                p.addcdiv_(self.state[p]["m"], self.state[p]["v"].sqrt() + shared["d"] * 1e-8, value=-rate)


class Insists(torch.optim.SGD):
    def step(self, closure=None):
        assert closure is not None
        self.zero_grad()
        super().step(closure)


class ScheduleFree(torch.optim.Optimizer):
    """Schedule-free SGD (arXiv 2405.15682). It trains at y, between the iterate z and the average x."""

    def __init__(self, params, lr, fault=None):
        super().__init__(params, {"lr": lr, "t": 0, "training": False})
        self.fault = fault

    def _move(self, training, weight):
        for group in self.param_groups:
            if group["training"] != training or (self.fault == "no guard" and not training):
                for p in group["params"]:
                    if "z" in self.state[p]:
                        p.data.lerp_(self.state[p]["z"], weight)
            group["training"] = training

    def train(self):
        self._move(True, 0 if self.fault == "eval does nothing" else 0.1)

    def eval(self):
        self._move(False, 0 if self.fault == "eval does nothing" else 1 - 1 / (0.8 if self.fault == "far" else 0.9))
        if self.fault == "forgets":
            self.param_groups[0]["t"] = 0

    def step(self):
        for group in self.param_groups:
            if not group["training"]:
                raise RuntimeError("call train() first")
            group["t"] += 1
            for p in group["params"]:
                z = self.state[p].setdefault("z", p.detach().clone())
                p.data.lerp_(z, 1 / group["t"]).add_(p.grad, alpha=group["lr"] * (0.9 * (1 - 1 / group["t"]) - 1))
                z.sub_(p.grad, alpha=group["lr"])


class TwoRules(torch.optim.Optimizer):
    """As Muon with an auxiliary Adam, it takes only groups, and each kind of group has its own exact set of keys."""

    def __init__(self, groups):
        for group in groups:
            defaults = {"lr": 0.02, "scale": 7.0} if group.get("use_sign") else {"lr": 0.3, "weight_decay": 0.7}
            group.update(defaults | group)
            assert set(group) == {"params", "use_sign", *defaults}
        super().__init__(groups, {})

    def direction(self, p, group):
        return group["scale"] * p.grad.sign() if group["use_sign"] else p.grad + group["weight_decay"] * p.data

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p.data -= group["lr"] * self.direction(p, group)
