"""The op `psgd_quad`, and the cases that are listed for it by hand."""

from collections.abc import Callable
from typing import Any

import torch

from torch_impl import PSGDQuad

from ...declare import Case, Draw, Inputs, Sharding, optimizer_op
from ..naming import BF16, FP32, named
from .bench import BENCHMARKS, GPT2_BLOCK
from .draws import PSGDRandomness
from .inputs import Shapes, psgd_inputs, whitening
from .other_rules import OTHER_RULES
from .plain import EagerPSGD
from .reference import NOT_FOR_UPDATE, read_state, reference, state_flaws
from .replay import REPLAY
from .space import SPACE


def _case(
    name: str, dtype: torch.dtype, draw: Callable[[Draw], Inputs], *checks: str, quick: bool = False, **options: Any
) -> Case:
    return Case(named(name, dtype, options.get("tf32", False)), draw, dtype, quick, checks, **options)


_SMALL = [(8, 8), (8, 8), (40, 5), (40, 5)]  # a batch of two dense factors, and one of a diagonal and a dense
_SHAPES: dict[str, Shapes] = {
    "scalar-and-vector": [(1, 5, 1, 6), (), (2500,)],
    "three-axes": [(3, 4, 5)],
    "convolution": [(16, 8, 3, 3)],
}
_NARROW: Inputs = {"preconditioner_dtype": BF16}
_SKIPPING: Inputs = {"preconditioner_update_probability": 0.7}
_CLIPPED: Inputs = {"preconditioner_init_scale": 3.0, "grad_clip_max_amps": (1.5, 2.5), "betaL": 0.5, "damping": 0.05}
_FIT_LAST: Inputs = {
    "whiten_grad": False,
    "update_preconditioner_first": False,
    "preconditioner_init_scale": None,
    "damping": 0.01,
}

_UNEVEN = [(7, 9), (7, 9), (2, 5), (40, 5), (5,), ()]  # On 3 and 4 ranks, some shards are empty.
_SHARDED = (
    _case("skipped-updates", BF16, psgd_inputs(_UNEVEN, 6, **_SKIPPING), quick=True),
    _case("whiten-momentum-last", FP32, psgd_inputs(_UNEVEN, 3, **_FIT_LAST)),
)

PSGD_QUAD = optimizer_op(
    name="psgd_quad",
    summary="The PSGD-QUAD optimizer: its update and all of its state, step by step",
    kernel=PSGDQuad,
    reference=reference,
    draws=PSGDRandomness(),
    read_state=read_state,
    state_flaws=state_flaws,
    variants=OTHER_RULES,
    not_for_update=NOT_FOR_UPDATE,
    matmul_dtype=lambda options: options["preconditioner_dtype"],
    axes=dict.fromkeys(["update", "momentum", *(f"Q{axis}" for axis in range(8))], ("row", "column")),
    replay=REPLAY,
    own_kernel=True,
    plain=EagerPSGD,
    benchmarks=BENCHMARKS,
    cases=(
        _case("clipped", FP32, psgd_inputs(_SMALL, 6, momentum=0.7, **_CLIPPED), quick=True),
        _case("skipped-updates", BF16, psgd_inputs(_SMALL, 6, **_SKIPPING), "determinism", quick=True),
        _case(
            "zero-first-gradient",
            FP32,
            psgd_inputs(_SMALL[:1], 3, lambda step: 1e-4 * step, preconditioner_init_scale=None),
            quick=True,
        ),
        *(
            _case(name, dtype, psgd_inputs(shapes, 6), "determinism")
            for name, shapes in _SHAPES.items()
            for dtype in (FP32, BF16)
        ),
        *(_case("whiten-momentum-last", dtype, psgd_inputs(_SMALL, 6, **_FIT_LAST)) for dtype in (FP32, BF16)),
        _case("all-diagonal", FP32, psgd_inputs([(70, 130), (5, 6, 7)], 6, preconditioner_max_size=4)),
        _case("three-diagonals", FP32, psgd_inputs([(2, 3, 2)] * 2, 3, preconditioner_max_size=1), quick=True),
        _case("all-dense", FP32, psgd_inputs([(70, 130), (33,)], 6, preconditioner_max_skew=100.0)),
        _case("weight-decay", FP32, psgd_inputs(_SMALL, 6, lr=0.5, weight_decay=0.5)),
        _case("tiny-gradients", BF16, psgd_inputs(_SMALL, 4, lambda step: 1e-20)),
        _case("zero-undamped", FP32, psgd_inputs(_SMALL[:1], 3, lambda step: step, damping=0.0), quick=True),
        _case("huge-gradients", FP32, psgd_inputs([(66, 70)] * 2, 2, lambda step: 1e12), quick=True),
        _case("one-huge-in-a-batch", FP32, psgd_inputs(_SMALL[2:], 2, last=1e12), quick=True),
        *(_case("drift-200-steps", dtype, psgd_inputs([(40, 5)], 200, **_SKIPPING)) for dtype in (FP32, BF16)),
        *(_case("whitening", dtype, whitening) for dtype in (FP32, BF16)),
        *(_case("gpt2-block", dtype, psgd_inputs(GPT2_BLOCK, 4), "determinism", gpu_gib=12) for dtype in (FP32, BF16)),
        _case("gpt2-block", FP32, psgd_inputs(GPT2_BLOCK, 4), tf32=True, gpu_gib=12),
        _case("bf16-factors", FP32, psgd_inputs(_SMALL[1:3], 3, **_NARROW), "determinism", quick=True),
        _case("fp32-factors", BF16, psgd_inputs(_SMALL[1:3], 4, preconditioner_dtype=FP32, **_FIT_LAST)),
        _case("gpt2-mlp-bf16-factors", FP32, psgd_inputs(GPT2_BLOCK[3:], 3, **_NARROW), gpu_gib=6),
        # Its short last axis is moved to the front, and the Gram matrix of that axis is summed in slabs.
        _case("short-last-axis", FP32, psgd_inputs([(16, 72, 2)], 2), quick=True),
        _case("stacked-experts", BF16, psgd_inputs([(3, 264, 328)], 3), "determinism", gpu_gib=2),
        SPACE,
    ),
    sharding=(
        Sharding({"params": 0}, _SHARDED, (2, 3, 4), PSGDQuad, name="fsdp"),
        Sharding({"params": 1}, _SHARDED[:1], (3,), PSGDQuad, name="tp"),
    ),
)
