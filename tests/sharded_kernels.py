"""Someone's sharded kernels, right and wrong. Ranks are other processes, so these need a module of their own."""

import ctypes
import os
import subprocess
import sys
import time

import jax.numpy as jnp
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

from compare import Case, Op, Sharding


class Reduce(torch.autograd.Function):
    """All-reduces so many times in the forward, and so many in the backward."""

    @staticmethod
    def forward(ctx, x, forwards, backwards):
        ctx.backwards, x = backwards, x.clone()
        for _ in range(forwards):
            dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, dx):
        return Reduce.apply(dx, ctx.backwards, 0), None, None


def mlp(x, up, down, fault):
    rank, last = dist.get_rank(), dist.get_rank() == dist.get_world_size() - 1
    if last and fault in ("dies", "hangs"):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        with open("pids", "a") as file:
            print(os.getpid(), child.pid, file=file)
        ctypes.string_at(0) if fault == "dies" else time.sleep(600)
    if last and fault == "raises":
        raise ValueError("no such shard")
    if last and fault == "leaves":
        return x
    hidden = torch.tanh(Reduce.apply(x, 0, {"dx-missing": 0, "dx-doubled": 2}.get(fault, 1)) @ up)
    y = Reduce.apply(hidden @ down, {"missing": 0, "doubled": 2}.get(fault, 1), 0)
    return y * (1 + 2**-23) if fault == "drifts" and rank == 1 else y


def mlp_op(*faults, dtype=torch.float32):
    def case(fault):
        def inputs(draw):
            up, down = draw.normal(32, 50, std=0.2), draw.normal(50, 32, std=0.2)
            return {"x": draw.normal(24, 32), "up": up, "down": down, "fault": fault}

        return Case(fault, inputs, dtype, checks=())

    return Op(
        "mlp",
        mlp,
        lambda x, up, down, fault: jnp.tanh(x @ up) @ down,
        [*map(case, faults)],
        differentiable=("x", "up", "down"),
        sharding={"x": Replicate(), "up": Shard(1), "down": Shard(0)},
    )


FATAL = mlp_op("dies", "hangs", "right")


class WaitsElsewhere(torch.autograd.Function):
    """In one of the passes, the last rank raises while the others wait for it outside torch.distributed."""

    @staticmethod
    def forward(ctx, x, where):
        ctx.where = where
        WaitsElsewhere.fail_if(where == "forward")
        return 2 * x

    @staticmethod
    def backward(ctx, dy):
        WaitsElsewhere.fail_if(ctx.where == "backward")
        if ctx.where == "nowhere":
            time.sleep(1.5 * dist.get_rank())
            raise ValueError("every rank fails, each in its own time")
        return 2 * dy, None

    @staticmethod
    def fail_if(condition):
        if condition and dist.get_rank() == dist.get_world_size() - 1:
            raise ValueError("no such shard")
        if condition:
            time.sleep(600)
            os._exit(1)


def waits_elsewhere(x, where):
    return WaitsElsewhere.apply(x, where)


def waiting_op(where):
    cases = [Case("case", lambda draw: {"x": draw.normal(8, 8), "where": where}, checks=())]
    sharding = dict.fromkeys("xy", Shard(0))
    return Op("waits", waits_elsewhere, lambda x, where: 2 * x, cases, differentiable="x", sharding=sharding)


def waves(x, offset_until, group):
    """Each rank has 10 tokens, of which the last may have fewer."""
    first = min(dist.get_rank(group), offset_until) * 10
    return x * torch.cos(torch.arange(first, first + len(x), device=x.device) / 8)[:, None]


def waves_op(offset_until):
    return Op(
        "waves",
        waves,
        lambda x, offset_until: x * jnp.cos(jnp.arange(len(x)) / 8)[:, None],
        [Case("case", lambda draw: {"x": draw.normal(38, 8), "offset_until": offset_until}, checks=())],
        axes=dict.fromkeys("xy", ("token", "channel")),
        differentiable="x",
        sharding=Sharding({"x": "token", "y": "token"}, ranks=[4]),
    )


def twice(x):
    return 2 * x


class NormalisesItsShard(torch.optim.Optimizer):
    """Normalised gradient descent, which takes the norm of what this rank holds."""

    def __init__(self, params, lr=1e-2):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                p, grad = (x.to_local() if hasattr(x, "to_local") else x for x in (p, p.grad))
                p.sub_(group["lr"] * grad / (grad.norm() + 1e-30))


def row_parallel(x, w, scale):
    return Reduce.apply(x @ w, 1, 0) * scale


def row_parallel_op(scale=1.0, **case):
    def inputs(draw):
        return {"x": draw.normal(64, 256), "w": draw.normal(256, 64), "scale": scale}

    cases = [Case("bf16", inputs, torch.bfloat16, checks=(), **case)]
    return Op("row_parallel", row_parallel, lambda x, w, scale: x @ w, cases, sharding={"x": Shard(1), "w": Shard(0)})
