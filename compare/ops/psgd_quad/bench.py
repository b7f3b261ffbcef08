"""The PSGD-QUAD benchmarks, their floor, and their peers."""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...declare import Benchmark, Case, Inputs, Peer
from ..naming import BF16, FP32, named
from .inputs import Shapes, psgd_inputs
from .plain import EagerPSGD

Constructors = dict[str, Callable[..., Optimizer]]
GPT2_BLOCK = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
LLAMA_1B_BLOCK = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048), (8192, 2048), (8192, 2048), (2048, 8192)]
_KERNELS = [(c, inputs, 3, 3) for c in (64, 128, 256, 512) for inputs in (max(64, c // 2), c, c, c)]
CONV_NET = [*_KERNELS, *[kernel[:1] for kernel in _KERNELS] * 2]  # with a norm's weight and bias for each kernel
EXPERTS_BLOCK = [(16, 768, 2048), (16, 768, 2048), (16, 2048, 768)]


def work(inputs: Inputs, backward: bool) -> tuple[float, float]:
    """Count the products, of which the symmetric ones need only half.

    A dense factor is squared and applied. A fit does both again, and adds a Gram matrix and the two products of F Q F.
    The gradient is read, and the momentum and the parameter are read and written.
    """
    params, fits = inputs["params"], inputs["options"].get("preconditioner_update_probability", 1)
    dense = [(n, p.numel()) for p in params for n in p.shape if n * n <= p.numel()]
    flops = sum(2 * n * numel + n**3 + fits * (3 * n * numel + 4 * n**3) for n, numel in dense)
    return flops, 5 * sum(p.nbytes for p in params)


class _GivenGradients(torch.autograd.Function):
    """A loss whose gradients are those that the parameters already hold."""

    @staticmethod
    def forward(ctx: Any, *params: Tensor) -> Tensor:
        ctx.grads = tuple(p.grad for p in params)
        return params[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        return ctx.grads


def _upstream(inputs: Inputs) -> Constructors:
    """Xi-Lin Li's psgd.py is not on an index. It is timed if it can be imported."""
    psgd = importlib.import_module("psgd")

    class KronWhiten(torch.optim.Optimizer):
        def __init__(self, params: Sequence[Tensor], lr: float, seed: int, **options: float) -> None:
            super().__init__(params, {"lr": lr})
            self.inner = psgd.KronWhiten(params, preconditioner_init_scale=1.0, momentum=0.95, dQ="QUAD", **options)

        def step(self, closure: Any = None) -> Any:
            (group,) = self.param_groups
            self.inner.lr_params = group["lr"]
            return self.inner.step(lambda: _GivenGradients.apply(*group["params"]))

    return {"": KronWhiten}


def _compiling_peer(name: str) -> Any:
    """Import a peer that compiles anew for each shape. At torch's own limit it would raise, or run eagerly."""
    importlib.import_module("torch._dynamo").config.recompile_limit = 256
    return importlib.import_module(name)


def _heavyball(inputs: Inputs) -> Constructors:
    """Its compiled PSGD has triangular factors, and so another update. It fits them as often as ours does."""
    heavyball = _compiling_peer("heavyball")

    def make(params: Sequence[Tensor], lr: float, **options: Any) -> Optimizer:
        dtype = params[0].dtype
        optimizer: Optimizer = heavyball.PSGDKron(
            params,
            lr=lr,
            preconditioner_update_probability=options.get("preconditioner_update_probability", 1.0),
            q_dtype=str(options.get("preconditioner_dtype", dtype)).removeprefix("torch."),
            storage_dtype=str(dtype).removeprefix("torch."),
            precond_init_scale=1.0,
            consume_grad=False,
        )
        return optimizer

    return {"": make}


def _dion(inputs: Inputs) -> Constructors:
    dion = _compiling_peer("dion")
    return {
        "": lambda params, lr, **_: dion.Muon(params, lr=lr),
        "symmetric products": lambda params, lr, **_: dion.Muon(params, lr=lr, use_triton=True),
    }


_ADAMW = Peer(
    "fused AdamW", lambda _: {"": lambda params, lr, **_: torch.optim.AdamW(params, lr, fused=True)}, same_maths=False
)
_MUON = Peer("torch's Muon", lambda _: {"": lambda params, lr, **_: torch.optim.Muon(params, lr)}, same_maths=False)
_DION = Peer("Dion's Muon", _dion, same_maths=False)
_HEAVYBALL = Peer("HeavyBall's PSGDKron", _heavyball, same_maths=False)


def _benchmark(
    name: str, dtype: torch.dtype, block: Shapes, blocks: int, *, tf32: bool = False, **options: Any
) -> Benchmark:
    """Time a model of like blocks. A parameter's bits do not depend on the others, so one of each shape is verified."""
    name = named(name, dtype, tf32)
    distinct = Case(name, psgd_inputs(list(dict.fromkeys(block)), 2, **options), dtype, checks=(), tf32=tf32)
    peers = [Peer("eager torch", lambda _: {"": EagerPSGD}, distinct), _HEAVYBALL, _ADAMW]
    if "preconditioner_dtype" not in options:
        peers.append(Peer("upstream KronWhiten", _upstream, distinct))
    axes = {len(shape) for shape in block}
    if axes <= {2, 3}:  # Dion takes a stack of experts as so many matrices.
        peers.append(_DION)
    if axes == {2}:
        peers.append(_MUON)
    gpu_gib = max(12, sum(map(math.prod, set(block))) / 1e6)  # The verification needs about a KiB for each element.
    whole = Case(name, psgd_inputs([*block] * blocks, 2, **options), dtype, tf32=tf32, gpu_gib=gpu_gib)
    return Benchmark(whole, work, peers, verified_on=distinct)


BENCHMARKS = [
    _benchmark("gpt2-small", BF16, GPT2_BLOCK, 12),
    _benchmark("gpt2-small", FP32, GPT2_BLOCK, 12),
    _benchmark("gpt2-small", FP32, GPT2_BLOCK, 12, tf32=True),
    _benchmark("gpt2-small-no-fit", BF16, GPT2_BLOCK, 12, preconditioner_update_probability=0.0),
    _benchmark("llama-1b", BF16, LLAMA_1B_BLOCK, 16),
    _benchmark("llama-1b", FP32, LLAMA_1B_BLOCK, 16),
    _benchmark("llama-1b-bf16-factors", FP32, LLAMA_1B_BLOCK, 16, preconditioner_dtype=BF16),
    _benchmark("llama-1b-no-fit", BF16, LLAMA_1B_BLOCK, 16, preconditioner_update_probability=0.0),
    _benchmark("conv-net", FP32, CONV_NET, 1),
    _benchmark("stacked-experts", BF16, EXPERTS_BLOCK, 4),
]
