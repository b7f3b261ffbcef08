"""The benchmarks of `moe_lora`, and their floor."""

import dataclasses
import functools

from ...declare import Benchmark, Case, Inputs, Peer
from ..naming import BF16, named
from .inputs import MODELS, MoeInputs
from .peers import GROUPED_MM, SCATTERMOE, SONIC_MOE, VLLM
from .shards import BASE, WEIGHTS


def work(inputs: Inputs, backward: bool, base_trained: bool = False) -> tuple[float, float]:
    """Return the FLOPs and the bytes. Each routed pair meets every weight of its expert, and idle experts are not read.

    The backward does as much again for the input's gradient, and then once more for each weight that is trained.
    """
    ids, x = inputs["expert_ids"], inputs["input_data"]
    weights = {name: inputs[name] for name in WEIGHTS if inputs[name] is not None}
    per_expert = sum(each[0].numel() for each in weights.values())
    flops, size = 2 * ids.numel() * per_expert, len(ids.unique()) * per_expert * x.element_size() + 2 * x.nbytes
    if not backward:
        return flops, size
    trained = [each for name, each in weights.items() if base_trained or name not in BASE]
    gradient_flops = 2 * ids.numel() * sum(each[0].numel() for each in trained)
    return 2 * flops + gradient_flops, 2 * size + sum(each.nbytes for each in trained)


def _inference(model: str, T: int) -> Benchmark:
    sizes = dataclasses.replace(MODELS[model], T=T)
    case = Case(named(f"{model}-T{T}", BF16), sizes, BF16, quick=False, checks=(), gradients=False, gpu_gib=12)
    return Benchmark(case, work, [GROUPED_MM, VLLM])


def _training(name: str, sizes: MoeInputs, peers: list[Peer], gpu_gib: float, base_trained: bool = False) -> Benchmark:
    frozen = () if base_trained else BASE
    case = Case(named(f"{name}-T{sizes.T}", BF16), sizes, BF16, quick=False, checks=(), frozen=frozen, gpu_gib=gpu_gib)
    return Benchmark(case, functools.partial(work, base_trained=base_trained), peers)


def _with_adapters(model: str, T: int, gpu_gib: float = 20) -> Benchmark:
    sizes = dataclasses.replace(MODELS[model], T=T, r=16)
    return _training(f"train-{model}", sizes, [GROUPED_MM, SCATTERMOE], gpu_gib)


def _without_adapters(T: int, base_trained: bool) -> Benchmark:
    sizes = dataclasses.replace(MODELS["qwen3-30b-a3b"], T=T, r=0)
    if base_trained:
        return _training("full-qwen3-30b-a3b", sizes, [SONIC_MOE], 60, base_trained=True)
    return _training("frozen-qwen3-30b-a3b", sizes, [SONIC_MOE], 30)


def _skewed() -> Benchmark:
    sizes = dataclasses.replace(MODELS["qwen3-30b-a3b"], T=8192, r=16, routing="zipf")
    return _training("train-skewed-qwen3-30b-a3b", sizes, [GROUPED_MM, SCATTERMOE], 20)


def _changing_lengths() -> Benchmark:
    """Return a fine-tune whose T is somewhere else between 300 and 3,000 in each step."""
    sizes = dataclasses.replace(MODELS["qwen3-30b-a3b"], T=1024, r=16)
    others = [dataclasses.replace(sizes, T=300 + step * 1669 % 2700) for step in range(1, 65)]
    return dataclasses.replace(_training("changing-qwen3-30b-a3b", sizes, [], 20), other_lengths=others)


_MOST_MEASURED = ("deepseek-v2-lite", "qwen3-30b-a3b")
BENCHMARKS = [
    *(_inference(model, T) for model in _MOST_MEASURED for T in (16, 512, 4096, 16384)),
    *(_with_adapters(model, T) for model in _MOST_MEASURED for T in (512, 4096, 16384)),
    _with_adapters("mixtral", 8192, gpu_gib=50),
    _with_adapters("deepseek-v3", 4096, gpu_gib=30),
    _with_adapters("olmoe", 8192),
    _with_adapters("512-experts", 8192, gpu_gib=30),
    _skewed(),
    *(_without_adapters(T, base_trained) for base_trained in (False, True) for T in (4096, 16384, 32768)),
    _changing_lengths(),
]
