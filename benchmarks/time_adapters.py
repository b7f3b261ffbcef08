"""What each kind of adapter costs in `moe_lora`: `python -m benchmarks.time_adapters MODEL TOKENS`, on a GPU.

The times are of both passes with a frozen base, and are not verified. A card's clock falls as it heats, so the kinds
take turns, and each gets the median of its turns.
"""

import argparse
import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

import torch

from compare import Case
from compare.checks.runner import exam_for
from compare.commands.bench import clock
from compare.ops.moe_lora import MOE_LORA
from compare.ops.moe_lora.inputs import MODELS, MoeInputs
from compare.ops.moe_lora.peers import grouped_mm
from compare.ops.moe_lora.shards import BASE

_TURNS = 3
_AS_IN_PEFT = {"r": 16, "fp32_adapters": True, "peft": True}
KINDS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "none": (torch.bfloat16, {"r": 0}),
    **{f"rank-{rank}": (torch.bfloat16, {"r": rank}) for rank in (8, 16, 32, 64, 128)},
    "fp32-adapters": (torch.bfloat16, _AS_IN_PEFT),
    "fp16": (torch.float16, {"r": 16}),
    "fp16-with-fp32-adapters": (torch.float16, _AS_IN_PEFT),
}


def _step(kernel: Any, sizes: MoeInputs, dtype: torch.dtype) -> Callable[[], object]:
    case = Case("adapters", sizes, dtype, checks=(), frozen=BASE, gpu_gib=12)
    return exam_for(MOE_LORA, case, "cuda", 0).passes()[-1].prepare(kernel)


def steps_of(model: str, tokens: int, kind: str, with_peer: bool) -> dict[str, Callable[[], object]]:
    """Return our step, and the peer's if it is wanted. That takes only dense adapters, and compiles only in bf16."""
    dtype, adapters = KINDS[kind]
    sizes = dataclasses.replace(MODELS[model], T=tokens, **adapters)
    steps = {kind: _step(MOE_LORA.kernel, sizes, dtype)}
    if with_peer and adapters["r"]:
        peer = grouped_mm if dtype == torch.float16 else torch.compile(grouped_mm, fullgraph=True, dynamic=False)
        steps[f"{kind}, grouped_mm"] = _step(peer, dataclasses.replace(sizes, peft=False), dtype)
    return steps


def show_times(steps: dict[str, Callable[[], object]]) -> None:
    turns = [{name: clock.device_ms(step) for name, step in steps.items()} for _ in range(_TURNS)]
    for name, step in steps.items():
        times = [turn[name] for turn in turns]
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"{name}: {statistics.median(times):.2f} ms ({spread}), {clock.peak_mib(step):,.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(MODELS))
    parser.add_argument("tokens", type=int)
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--peer", action="store_true", help="Time a version with torch._grouped_mm too.")
    asked = parser.parse_args()
    steps: dict[str, Callable[[], object]] = {}
    for kind in asked.kinds:
        steps |= steps_of(asked.model, asked.tokens, kind, asked.peer)
    show_times(steps)


if __name__ == "__main__":
    main()
