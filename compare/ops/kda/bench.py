"""The KDA benchmarks, and fla-core as their peer."""

import functools
import os
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...op import Benchmark, Case, Inputs, Peer
from ..naming import BF16, named
from .inputs import KdaInputs

_REGIMES = {"softplus": "model", "bounded": "bounded", "steep": "steep", "given": "plain"}
_PACK = (2900, 47, 1300, 1, 640, 2048, 193, 1063)
_LAST_HEAD = {"head": slice(-1, None), "head*key": slice(-128, None)}


def _fla() -> Any:
    os.environ.setdefault("FLA_USE_FAST_OPS", "1")  # It reads this when it is first imported.
    import fla.ops.kda

    return fla.ops.kda


def _chunk_settings(inputs: Inputs) -> dict[str, Callable[..., Any]]:
    """The bounded cases also pass `safe_gate`, which is its fast path."""
    return {"": _fla().chunk_kda, "disable_recompute": functools.partial(_fla().chunk_kda, disable_recompute=True)}


def _work(inputs: Inputs, backward: bool) -> tuple[float, float]:
    """Each token recalls from the state, writes to it and reads it. The backward has two products for each of those."""
    read = sum(x.nbytes for x in inputs.values() if isinstance(x, Tensor))
    written = sum(inputs[name].nbytes for name in ("v", "initial_state") if name in inputs)
    flops = 6 * inputs["v"].numel() * inputs["k"].shape[3]
    return (3 * flops, 3 * read + 2 * written) if backward else (flops, read + written)


def _chunk(
    gate: str, B: int, T: int, H: int, gib: float, *, backward: bool = True, pack: tuple[int, ...] | None = None
) -> Benchmark:
    name = named(f"{gate}-{'ragged' if pack else f'B{B}'}-T{T}-H{H}", BF16, False)
    inputs = KdaInputs(_REGIMES[gate], T, H, 128, 128, B=B, lengths=pack, state=False)
    scaling = T > 32768  # These show how time and memory grow. The reference has room for one head of them.
    case = Case(name, inputs, BF16, gradients=backward, gpu_gib=gib, window=_LAST_HEAD if scaling else {})
    peers = [] if scaling else [Peer("fla-core", _chunk_settings)]
    return Benchmark(case, _work, peers, first_call=(gate, B, T, H) == ("softplus", 1, 8192, 32) and not pack)


CHUNK = [
    *(
        benchmark
        for gate in ("softplus", "bounded")
        for benchmark in (
            _chunk(gate, 1, 8192, 32, 16),
            _chunk(gate, 4, 4096, 32, 30),
            _chunk(gate, 1, 32768, 32, 54),
            _chunk(gate, 1, 8192, 96, 20, backward=False),
            _chunk(gate, 1, 8192, 32, 24, backward=False, pack=_PACK),
        )
    ),
    _chunk("steep", 1, 8192, 32, 16),  # our slowest gate
    _chunk("given", 1, 8192, 32, 16),  # nothing fused, and the log decay in fp32
    _chunk("softplus", 1, 81920, 32, 20),
    _chunk("softplus", 1, 327680, 32, 62),
]
RECURRENT = [
    Benchmark(
        Case(named("decode-B256-H32", BF16, False), KdaInputs("model", 1, 32, 128, 128, B=256), BF16, gpu_gib=20),
        _work,
        [Peer("fla-core", lambda inputs: {"": _fla().fused_recurrent_kda})],
    )
]
