"""The KDA benchmarks."""

import dataclasses
import random

import torch
from torch import Tensor

from ...declare import Benchmark, Case, Inputs
from ..naming import BF16, FP16, FP32, named
from . import peers
from .inputs import KdaInputs
from .replay import V_FIRST

_REGIMES = {"softplus": "model", "bounded": "bounded", "steep": "steep", "given": "plain"}
_PACK = (2900, 47, 1300, 1, 640, 2048, 193, 1063)
_FEW_HEADS = ((2, 1024, 8), (1, 2048, 4), (1, 4096, 8), (1, 8192, 12), (1, 16384, 4), (1, 16384, 8))
_LAST_HEAD = {"head": slice(-1, None), "head*key": slice(-128, None)}


def _work(inputs: Inputs, backward: bool) -> tuple[float, float]:
    """Each token recalls from the state, writes to it and reads it. The backward has two products for each of those."""
    read = sum(x.nbytes for x in inputs.values() if isinstance(x, Tensor))
    written = sum(inputs[name].nbytes for name in ("v", "initial_state") if name in inputs)
    flops = 6 * inputs["v"].numel() * inputs["k"].shape[3]
    return (3 * flops, 3 * read + 2 * written) if backward else (flops, read + written)


def _chunk(
    gate: str,
    B: int,
    T: int,
    H: int,
    gib: float,
    *,
    backward: bool = True,
    pack: tuple[int, ...] | None = None,
    dtype: torch.dtype = BF16,
) -> Benchmark:
    name = named(f"{gate}-{'ragged' if pack else f'B{B}'}-T{T}-H{H}", dtype, False)
    inputs = KdaInputs(_REGIMES[gate], T, H, 128, 128, B=B, lengths=pack, state=False)
    very_long = T > 32768  # The reference has room for one head of these.
    case = Case(name, inputs, dtype, gradients=backward, gpu_gib=gib, window=_LAST_HEAD if very_long else {})
    first_call = (gate, B, T, H) == ("softplus", 1, 8192, 32) and not pack
    return Benchmark(case, _work, [peers.FLA_CHUNK] if T * H <= 2**20 else [], first_call)


def _prefill(B: int, T: int, H: int, gib: float, packed: bool = False, forgetful: bool = False) -> Benchmark:
    """B sequences of T tokens, in the one form that the two strongest peers take. cuDNN's gains from a fast decay."""
    sizes: Inputs = {"T": B * T, "lengths": (T,) * B} if packed else {"T": T, "B": B}
    inputs = KdaInputs("forgetful" if forgetful else "bounded", H=H, K=128, V=128, v_first=True, **sizes)
    suffix = "-forgetful" if forgetful else ""
    name = named(f"prefill-{'packed' if packed else 'B'}{B}-T{T}-H{H}{suffix}", BF16)
    case = Case(name, inputs, BF16, gradients=False, gpu_gib=gib, axes=V_FIRST)
    return Benchmark(case, _work, [peers.FLASHKDA, peers.CUDNN])


def _unfused(B: int, T: int, H: int, gib: float) -> Benchmark:
    """Return a benchmark in the one form that cuDNN's backward takes."""
    inputs = KdaInputs("plain", T, H, 128, 128, B=B, v_first=True)
    case = Case(named(f"unfused-B{B}-T{T}-H{H}", BF16), inputs, BF16, gpu_gib=gib, axes=V_FIRST)
    return Benchmark(case, _work, [peers.CUDNN_TRAINING])


def _other(dtype: torch.dtype, B: int, T: int, H: int, K: int, V: int, gib: float, group: int = 1) -> Benchmark:
    inputs = KdaInputs("model", T, H, K, V, B=B, group=group, state=False)
    heads = f"H{H}" if group == 1 else f"H{H}-HV{H * group}"
    case = Case(named(f"softplus-B{B}-T{T}-{heads}-K{K}-V{V}", dtype), inputs, dtype, gpu_gib=gib)
    return Benchmark(case, _work, [peers.FLA_CHUNK])


def _changing_lengths() -> Benchmark:
    """Packs of one to six sequences, as a training or a server has them. No two are alike."""
    generator, first = random.Random(0), KdaInputs("model", 2048, 32, 128, 128, lengths=(700, 1348))
    packs = [tuple(generator.randint(30, 1000) for _ in range(generator.randint(1, 6))) for _ in range(64)]
    others = [dataclasses.replace(first, T=sum(lengths), lengths=lengths) for lengths in packs]
    return Benchmark(Case(named("changing-lengths-H32", BF16), first, BF16, gpu_gib=6), _work, other_lengths=others)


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
    _chunk("softplus", 1, 1024, 32, 4),  # what one rank trains: the host's time counts
    _other(FP16, 1, 8192, 32, 128, 128, 16),
    _other(BF16, 4, 4096, 16, 64, 64, 10),
    _other(BF16, 1, 8192, 16, 128, 256, 16),
    _other(BF16, 4, 4096, 16, 96, 96, 16),
    _other(BF16, 1, 8192, 8, 256, 256, 16),
    _other(BF16, 1, 8192, 8, 128, 128, 16, group=4),
    _other(FP32, 1, 8192, 16, 128, 128, 12),
    _other(BF16, 1, 8192, 16, 192, 128, 16),
    _other(FP16, 4, 4096, 16, 64, 64, 10),
    _other(FP16, 1, 8192, 8, 256, 256, 16),
    _other(FP32, 4, 4096, 16, 96, 96, 16),
    _chunk("given", 1, 8192, 32, 16, dtype=FP16),
    _chunk("softplus", 1, 8192, 16, 30, pack=_PACK),
    # A rank has few heads under tensor parallelism.
    *(_chunk("bounded", *shape, 8) for shape in _FEW_HEADS),
    _chunk("softplus", 1, 65536, 4, 8),
    _changing_lengths(),
    _unfused(1, 8192, 32, 16),
    _unfused(4, 4096, 32, 30),
    _prefill(1, 8192, 32, 10),
    _prefill(4, 4096, 32, 18),
    _prefill(1, 8192, 96, 20),
    _prefill(8, 1024, 96, 30, packed=True),
    _prefill(256, 32, 32, 36, packed=True),
    _prefill(1, 8192, 12, 5),
    _prefill(1, 32768, 32, 30),
    _prefill(1, 8192, 32, 10, forgetful=True),
    _prefill(4, 4096, 32, 18, forgetful=True),
    _prefill(1, 8192, 96, 20, forgetful=True),
    _prefill(1, 8192, 12, 5, forgetful=True),
    _prefill(1, 32768, 32, 30, forgetful=True),
]


def _decode(B: int, gib: float) -> Benchmark:
    case = Case(named(f"decode-B{B}-H32", BF16), KdaInputs("model", 1, 32, 128, 128, B=B), BF16, gpu_gib=gib)
    return Benchmark(case, _work, [peers.FLA_RECURRENT])


_STEP = KdaInputs("bounded", 1, 32, 128, 128, v_first=True)
RECURRENT = [
    _decode(256, 20),
    _decode(1, 1),
    Benchmark(Case(named("step-H32", BF16), _STEP, BF16, gpu_gib=1, axes=V_FIRST), _work, [peers.VLLM_STEP]),
]
