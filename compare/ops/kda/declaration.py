"""`kda_chunk` and `kda_recurrent`."""

import dataclasses
import math
from typing import Any

import torch

import jax_ref
import torch_impl
from torch_impl.kda.routes import SCANS

from ...declare import EXTRA_CHECKS, Carry, Case, Op, Stages
from ..naming import BF16, DTYPES, FP16, FP32, named
from . import bench, paths, plain
from .inputs import KdaInputs as X
from .inputs import LargeState
from .replay import STATES, V_FIRST, replay
from .sharding import CONTEXT_PARALLEL
from .space import CHUNK, RECURRENT

_KEYS, _VALUES = ("batch", "token", "head", "key"), ("batch", "token", "head", "value")
AXES = {
    **dict.fromkeys(("q", "k", "g", "log_decay", "q_in", "k_in", "k_out", "W"), _KEYS),
    **dict.fromkeys(("v", "o", "U", "D"), _VALUES),
    **dict.fromkeys(("beta", "strength"), _KEYS[:3]),
    **dict.fromkeys(("Akk", "Aqk", "inverse"), (*_KEYS[:3], "column")),
    **dict.fromkeys(STATES, ("sequence", "head", "key", "value")),
    "has_initial_state": ("sequence",),
    "A_log": ("head",),
    "dt_bias": ("head*key",),
    "decay": ("chunk", "head", "key"),
    "states": ("chunk", "head", "key", "value"),
}
_RAGGED = (200, 1, 0, 64, 63, 129)
_STAGES_UNLESS_FP16 = {BF16: ("stages",), FP16: (), FP32: ("stages",)}
_FAR_END = {"batch": slice(-1, None)}


def _case(name: str, dtype: torch.dtype, inputs: X, *checks: str, quick: bool = False, **options: Any) -> Case:
    axes = V_FIRST if inputs.v_first else {}
    return Case(named(name, dtype, options.get("tf32", False)), inputs, dtype, quick, checks, axes=axes, **options)


def _quick(*args: Any) -> Case:
    return _case(*args, quick=True)


def _large_state(name: str, inputs: X, *checks: str, quick: bool = False, gpu_gib: float = 0) -> Case:
    """It is judged as tf32, which is as fine as fp16 and has fp32's range: fp16's underflow would excuse the fault."""
    x = LargeState(inputs)
    return Case(
        named(name, FP16), x, FP32, quick, checks, tf32=True, gpu_gib=gpu_gib, output_dtypes={"o": FP16},
        cotangents=x.tiny_cotangents(),
    )  # fmt: skip


# Shapes are shared where they can be, since compiling the reference is most of a small case's time.
_BOTH = (
    _quick("steep-T75", FP16, X("steep", 75, 2, 16, 16, group=2)),
    _quick("unnormed-batch", FP32, X("unnormed", 33, 1, 16, 16, B=2, state=False, scale=0.7), "tangent"),
    *(
        _case(f"{regime}-ragged", dtype, X(regime, 470, 4, 128, 128, lengths=_RAGGED), *_STAGES_UNLESS_FP16[dtype])
        for regime in ("model", "bounded", "repeated", "decay5", "steep", "unnormed")
        for dtype in DTYPES
    ),
    _case("every-check", BF16, X("model", 200, 2, 128, 128, B=2, group=2), *EXTRA_CHECKS),
    _case("fresh-states", FP32, X("model", 12, 2, 16, 24, lengths=(4, 0, 0, 1, 6), fresh=(0, 2, 3)), optional=True),
    _case("tuned-fresh-states", BF16, X("model", 65, 2, 128, 128, B=2, fresh=(1,)), optional=True),
    _case("one-token", BF16, X("model", 1, 4, 64, 64, B=3)),
    _case("unstable", FP32, X("unstable", 64, 2, 16, 32, state=False)),
    _case("negative-eigenvalues", BF16, X("model", 130, 4, 64, 64, negative=True, bare_gate=True)),
    _case("bounded-bare", FP16, X("bounded", 130, 1, 64, 64, group=4, bare_gate=True, v_first=True), "configs"),
    _case("K16-V256", BF16, X("plain", 100, 2, 16, 256)),
    _case("K256-V16", FP16, X("plain", 100, 2, 256, 16)),
    _case("K256-V256", BF16, X("model", 100, 4, 256, 256), "configs"),
    _case("K256-V256", FP32, X("plain", 100, 2, 256, 256), "configs"),
    _case("K60-V100", BF16, X("model", 100, 4, 60, 100), "stages"),
    _case("K191-V77", BF16, X("bounded", 100, 2, 191, 77, group=2, v_first=True)),
    _case("2048-sequences", BF16, X("model", 2048, 32, 32, 32, lengths=(1,) * 2048), gpu_gib=14),
    _case("kimi-linear-T8192", BF16, X("model", 8192, 32, 128, 128), "determinism", gpu_gib=16),
    _case("kimi-k3-T4096", BF16, X("bounded", 4096, 12, 128, 128, lengths=(3000, 96, 1000)), gpu_gib=9),
    _case("repeated-T2048", BF16, X("repeated", 2048, 8, 128, 128), gpu_gib=3),
    _case("model-T2048", FP32, X("model", 2048, 8, 128, 128), gpu_gib=3),
    _case("keys-past-2^31", BF16, X("plain", 256, 32, 128, 16, B=2049, state=False), gpu_gib=56, window=_FAR_END),
    _case("values-past-2^31", BF16, X("plain", 256, 32, 16, 128, B=2049, state=False), gpu_gib=46, window=_FAR_END),
)


def _forward_only(case: Case) -> Case:
    """With no backward, a large case takes under half of the memory."""
    return dataclasses.replace(case, gpu_gib=math.ceil(case.gpu_gib * 0.5))


_COMMON: dict[str, Any] = {
    "reference": jax_ref.kda_recurrent,
    "axes": AXES,
    "outputs": ("o", "final_state"),
    "output_dtypes": {"final_state": FP32},
    "static": ("cu_seqlens",),
    "tile": {"key": 128, "value": 128},
    "own_kernel": True,
    "fully_marked": True,
    "carry": Carry("token", "initial_state", "final_state"),
}

KDA_CHUNK = Op(
    name="kda_chunk",
    summary="Kimi Delta Attention, chunkwise, forward and backward",
    kernel=torch_impl.chunk_kda,
    replay=replay(chunked=True),
    plain=plain.kda_chunk,
    benchmarks=bench.CHUNK,
    kernel_form=jax_ref.kda_chunkwise,
    differentiable=("q", "k", "v", "g", "beta", "A_log", "dt_bias", "initial_state"),
    backward_optional=True,  # Other people's inference kernels are judged against this op too.
    stages=Stages(
        order={
            "gate": ("log_decay", "strength"),
            "cumulative sum": ("q_in", "k_in", "k_out", "decay"),
            "Akk and Aqk": ("Akk", "Aqk"),
            "solve": ("inverse",),
            "W and U": ("W", "U"),
            "state": ("states", "D", "final_state"),
            "output": ("o",),
        },
        reference=jax_ref.kda_stages,
        trace=torch_impl.chunk_kda_stages,
    ),
    configs=paths.configs(SCANS),
    path=paths.path,
    cases=(
        _quick("model-T63-K60", BF16, X("model", 63, 1, 60, 40, group=2, negative=True), *EXTRA_CHECKS),
        _quick("bounded-128-0-128", BF16, X("bounded", 260, 1, 16, 24, group=2, lengths=(128, 0, 128), v_first=True)),
        _quick("repeated-T75", FP32, X("repeated", 75, 2, 16, 16, group=2)),
        *(_quick("decay5-T75", dtype, X("decay5", 75, 2, 16, 16, group=2)) for dtype in (BF16, FP16)),
        _quick("one-token-K16", BF16, X("model", 1, 4, 16, 64, B=3)),
        _quick("tuned-T70", BF16, X("model", 70, 1, 128, 128), "configs"),
        *(_quick("spike-T20", dtype, X("spike", 20, 2, 80, 16)) for dtype in (BF16, FP32)),
        _quick("packed-K5", BF16, X("model", 12, 2, 5, 3, lengths=(4, 1, 6))),
        _quick("expanding-T14", BF16, X("expanding", 14, 1, 16, 16)),
        _case("steep-T20", FP32, X("steep", 20, 1, 16, 16), quick=True, tf32=True),
        _quick("saturated-T20", BF16, X("saturated", 20, 2, 80, 16)),
        _large_state("large-state-T40", X("model", 40, 2, 16, 16), quick=True),
        *_BOTH,
        _case("model-ragged", FP32, X("model", 470, 4, 128, 128, lengths=_RAGGED), tf32=True),
        # Hopper has kernels of its own for the heads of real models.
        *(
            _case("tuned-spike", x, X("spike", 140, 1, 128, 128, group=2, v_first=True, scale=0.5))
            for x in (BF16, FP16)
        ),
        _case("tuned-bare", BF16, X("model", 65, 2, 128, 128, B=2, state=False, negative=True, bare_gate=True)),
        _case("tuned-bounded", BF16, X("bounded", 90, 1, 128, 128, lengths=(67, 0, 20))),
        _case("tuned-bend", BF16, X("bend", 70, 1, 128, 128, lengths=(6, 64))),
        _case("tuned-whole-chunks", BF16, X("model", 64, 2, 128, 128, B=2)),
        *(_case("tuned-given", dtype, X("unnormed", 40, 2, 128, 128, B=2)) for dtype in (BF16, FP16)),
        _case("tuned-saturated", BF16, X("saturated", 140, 1, 128, 128, group=2, v_first=True, scale=0.5)),
        *(_case("tuned-V256", dtype, X("bounded", 70, 1, 128, 256)) for dtype in (BF16, FP16)),
        # Those kernels fill up other sizes with zeros.
        _case("tuned-K96-V72", BF16, X("model", 140, 1, 96, 72, group=2, lengths=(70, 0, 3)), "configs", "stages"),
        _case("tuned-K72-V136", BF16, X("unnormed", 70, 2, 72, 136, v_first=True)),
        _case("tuned-K64-V104", BF16, X("steep", 70, 2, 64, 104)),
        _case("tuned-K104-V64", FP16, X("bounded", 70, 2, 104, 64)),
        _case("tuned-K96-V72", FP16, X("plain", 140, 1, 96, 72, group=2, lengths=(70, 0, 3), scale=4.0), "configs"),
        *(
            _case("tuned-K32-V40", x, X("model", 70, 2, 32, 40), "configs", *_STAGES_UNLESS_FP16[x])
            for x in (BF16, FP16)
        ),
        _case("lasting-ragged", FP32, X("lasting", 170, 1, 128, 128, lengths=(131, 0, 32), v_first=True), "configs"),
        _case("lasting-batch", FP32, X("lasting", 40, 1, 128, 128, B=2, group=2), "configs", tf32=True),
        _case("K128-V96", FP32, X("model", 40, 1, 128, 96, B=2, group=2, state=False)),
        _case("K256-V128-ragged", BF16, X("steep", 340, 1, 256, 128, group=2, lengths=(270, 0, 65)), "configs"),
        *(_case("K136-V40", dtype, X("model", 140, 1, 136, 40, group=2), "configs") for dtype in (BF16, FP16)),
        _case("K256-V16", BF16, X("model", 100, 2, 256, 16)),
        _case("many-sequences", FP16, X("model", 65, 4, 128, 128, B=9)),
        _large_state("large-state-T2048", X("model", 2048, 1, 128, 128), gpu_gib=3),
        _large_state("tuned-large-state", X("model", 200, 1, 128, 128), "configs"),
        _case(
            "tuned-past-2-GiB", BF16, X("plain", 128, 32, 128, 128, B=2049, state=False), gpu_gib=44, window=_FAR_END
        ),
        _case("kimi-linear-T32768", BF16, X("model", 32768, 32, 128, 128), gpu_gib=54),
        # There, a few long sequences are cut into segments, or are each given several multiprocessors.
        _case("segments-lasting", BF16, X("lasting", 2600, 4, 128, 128), "determinism", gpu_gib=3),
        _case("segments-both-ways", BF16, X("bounded", 10300, 1, 128, 128), "determinism", gpu_gib=3),
        _case("segments-ragged", BF16, X("model", 8192, 1, 128, 128, group=2, lengths=(6000, 0, 2100)), gpu_gib=4),
        _case("segments-wide", BF16, X("lasting", 2600, 8, 128, 128), "determinism", gradients=False, gpu_gib=3),
        _case("segments-model", FP16, X("model", 2600, 2, 128, 128), gpu_gib=2),
        *(
            _case(f"long-{name}", BF16, inputs, "determinism", gradients=False, gpu_gib=gib)
            for name, inputs, gib in (
                ("steep-ragged", X("steep", 6200, 1, 128, 128, group=2, lengths=(4133, 0, 2050)), 2),
                ("relayed-ragged", X("steep", 1900, 1, 128, 128, group=2, lengths=(1333, 0, 550)), 1),
                ("K64-48-heads", X("bounded", 2049, 48, 64, 64, v_first=True), 3),
                ("given-48-heads", X("plain", 2050, 24, 128, 128, B=2), 6),
                ("K64", X("bounded", 2049, 4, 64, 64, v_first=True), 2),
            )
        ),
        *CHUNK.cases(),
    ),
    space=CHUNK,
    sharding=CONTEXT_PARALLEL,
    **_COMMON,
)

KDA_RECURRENT = Op(
    name="kda_recurrent",
    summary="Kimi Delta Attention, token by token, for decoding",
    kernel=torch_impl.fused_recurrent_kda,
    replay=replay(chunked=False),
    plain=plain.kda_recurrent,
    benchmarks=bench.RECURRENT,
    cases=(
        _quick("model-T7-K60", BF16, X("model", 7, 1, 60, 40, group=2, negative=True), *EXTRA_CHECKS),
        _quick("bounded-9-0-9", BF16, X("bounded", 20, 1, 16, 24, group=2, lengths=(9, 0, 9), v_first=True)),
        _quick("steep-T9", FP16, X("steep", 9, 2, 16, 16)),
        *(_forward_only(case) for case in _BOTH if case.name != "steep-T75-fp16"),
        _case("decode-B256", BF16, X("model", 1, 32, 128, 128, B=256), "determinism", gpu_gib=20),
        *RECURRENT.cases(),
    ),
    space=RECURRENT,
    **_COMMON,
)
