"""`moe_lora` under expert and tensor parallelism."""

import dataclasses
from typing import Any

import torch_impl

from ...declare import Case, Sharding
from ..naming import BF16, FP16, FP32, named
from .inputs import MoeInputs
from .shards import BASE, WEIGHTS

_TOKENS = ("input_data", "expert_ids", "weights", "y")
_SMALL = MoeInputs(T=13, E=5, H=40, I=26, k=3, r=4)  # No count of ranks from 2 to 4 divides T or E.
_CASES = (
    Case(named("hostile", BF16), dataclasses.replace(_SMALL, routing="hostile"), BF16, True, ("determinism",)),
    # One rank gets every token. On 3 and 4 ranks, some hold no token, no expert or no column.
    Case(named("idle-ranks", FP32), MoeInputs(2, 2, 24, 2, 2, (4, 0, 2), routing="last"), FP32, True, ()),
    Case(named("adapters", FP16), dataclasses.replace(_SMALL, fp32_adapters=True), FP16, False, (), frozen=BASE),
)


def _sharding(name: str, *dimensions: tuple[str, bool], whole_factors: bool = False, **options: Any) -> Sharding:
    """Each dimension of the mesh is the axis of the weights that it cuts, and whether it cuts the tokens too."""
    cut = {each: axes for each, axes in WEIGHTS.items() if each in BASE or not whole_factors}
    placements = {each: tuple(axis if axis in axes else None for axis, _ in dimensions) for each, axes in cut.items()}
    placements |= dict.fromkeys(_TOKENS, tuple("token" if own else None for _, own in dimensions))
    usual = Sharding(placements, _CASES, (2, 3, 4), torch_impl.moe_lora, dtensors=True, name=name)
    return dataclasses.replace(usual, **options)


def _in_pairs(ranks: int) -> tuple[int, int] | None:
    return (ranks // 2, 2) if ranks > 2 and ranks % 2 == 0 else None


SHARDINGS = (
    _sharding("ep", ("expert", True)),
    _sharding("tp", ("intermediate", False)),
    _sharding("ep-same-tokens", ("expert", False), whole_factors=True, cases=_CASES[:1], ranks=(3,)),
    _sharding("tp-own-tokens", ("intermediate", True), whole_factors=True, cases=_CASES[:1], ranks=(3,)),
    _sharding("ep-tp", ("expert", True), ("intermediate", False), mesh=_in_pairs),
)
