"""`psgd_quad`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_impl import PSGDQuad
from torch_impl.psgd_quad.draws import balance_coin, update_coin

from ...op import Benchmark, Case, Draw, Inputs, Op
from ..naming import BF16, FP32, named
from .bench import peers, work
from .plain import EagerPSGD
from .replay import REPLAY
from .twin import STEPPER, reference

Shapes = Sequence[tuple[int, ...]]


def _eventful_seed(start: int, steps: int, probability: float) -> int:
    """A seed whose early steps balance the first parameter's factors and, if updates can be skipped, skip one."""

    def eventful(seed: int) -> bool:
        updates = [update_coin(seed, t, probability) for t in range(min(steps, 6))]
        balances = any(updates[t] and balance_coin(seed, t, 0) for t in range(1, len(updates)))
        return steps < 2 or probability == 0 or (balances and (probability == 1 or not all(updates)))

    return next(filter(eventful, itertools.count(start)))


def psgd_inputs(
    shapes: Shapes, steps: int, size: Callable[[int], float] = lambda t: 1.0, last: float = 1.0, **options: Any
) -> Callable[[Draw], Inputs]:
    """Gradients have a scale of their own along each axis, times `size(step)`, so that there is something to whiten.

    The last parameter's are `last` times as large.
    """

    def draw_inputs(draw: Draw) -> Inputs:
        scales = []
        for shape in shapes:
            scale = torch.ones((), device=draw.device)
            for n in shape:
                scale = scale[..., None] * draw.uniform(n, low=0.4, high=1.6, dtype=FP32)
            scales.append(scale)
        scales[-1] = scales[-1] * last

        def gradients(draw: Draw, t: int) -> list[Tensor]:
            return [(draw.normal(*x.shape, dtype=FP32) * x * size(t)).to(draw.dtype) for x in scales]

        seed = _eventful_seed(
            int(draw.integers(high=2**40)), steps, options.get("preconditioner_update_probability", 1)
        )
        params = [draw.normal(*shape) for shape in shapes]
        return {
            "params": params,
            "gradients": gradients,
            "steps": steps,
            "param_scale": min(1.0, size(steps)) / 4,
            "options": {"lr": 0.01, "seed": seed} | options,
        }

    return draw_inputs


def _whitening(draw: Draw) -> Inputs:
    """G = A Z B for white Z and symmetric A and B, so the whitened gradient is Z = A^-1 G B^-1."""
    roots = []
    for n in (12, 12):
        rotation = torch.linalg.qr(draw.normal(n, n, dtype=torch.float64).cpu()).Q
        roots.append((rotation * torch.logspace(-0.7, 0, n, dtype=torch.float64) @ rotation.T).to(draw.device))
    A, B = roots
    seed = int(draw.integers(high=2**40))
    return {
        "params": [draw.normal(12, 12)],
        "gradients": lambda draw, t: [(A @ draw.normal(12, 12, dtype=torch.float64) @ B).to(draw.dtype)],
        "target": lambda grads: [A.inverse() @ grads[0].double() @ B.inverse()],
        "steps": 200,
        # One 12 x 12 sample a step leaves about 0.16, from a start near 0.8.
        "within": 0.3,
        "options": {"lr": 0.01, "momentum": 0.0, "update_preconditioner_first": False, "seed": seed},
    }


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
_GPT2_BLOCK = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
_SKIPPING: Inputs = {"preconditioner_update_probability": 0.7}
_CLIPPED: Inputs = {"preconditioner_init_scale": 3.0, "grad_clip_max_amps": (1.5, 2.5), "betaL": 0.5, "damping": 0.05}
_LATE: Inputs = {
    "whiten_grad": False,
    "update_preconditioner_first": False,
    "preconditioner_init_scale": None,
    "damping": 0.01,
}

PSGD_QUAD = Op(
    name="psgd_quad",
    summary="The PSGD-QUAD optimizer: its update and all of its state, step by step",
    kernel=PSGDQuad,
    reference=reference,
    stepper=STEPPER,
    axes={"Q": ("row", "column"), "update": ("row", "column"), "momentum": ("row", "column")},
    outputs=("update",),
    replay=REPLAY,
    strict=True,
    plain=EagerPSGD,
    benchmarks=[
        Benchmark(
            _case("gpt2-small", dtype, psgd_inputs(_GPT2_BLOCK * 12, 2), tf32=tf32, gpu_gib=54),
            work,
            peers(_case("gpt2-block", dtype, psgd_inputs(_GPT2_BLOCK, 2), tf32=tf32, gpu_gib=12)),
        )
        for dtype, tf32 in ((BF16, False), (FP32, True))
    ],
    cases=(
        _case("clipped", FP32, psgd_inputs(_SMALL, 6, momentum=0.7, **_CLIPPED), quick=True),
        _case("skipped-updates", BF16, psgd_inputs(_SMALL, 6, **_SKIPPING), "determinism", quick=True),
        _case(
            "zero-first-gradient",
            FP32,
            psgd_inputs(_SMALL[:1], 3, lambda t: 1e-4 * t, preconditioner_init_scale=None),
            quick=True,
        ),
        *(
            _case(name, dtype, psgd_inputs(shapes, 6), "determinism")
            for name, shapes in _SHAPES.items()
            for dtype in (FP32, BF16)
        ),
        *(_case("whiten-momentum-last", dtype, psgd_inputs(_SMALL, 6, **_LATE)) for dtype in (FP32, BF16)),
        _case("all-diagonal", FP32, psgd_inputs([(70, 130), (5, 6, 7)], 6, preconditioner_max_size=4)),
        _case("three-diagonals", FP32, psgd_inputs([(2, 3, 2)] * 2, 3, preconditioner_max_size=1), quick=True),
        _case("all-dense", FP32, psgd_inputs([(70, 130), (33,)], 6, preconditioner_max_skew=100.0)),
        _case("weight-decay", FP32, psgd_inputs(_SMALL, 6, lr=0.5, weight_decay=0.5)),
        _case("tiny-gradients", BF16, psgd_inputs(_SMALL, 4, lambda t: 1e-20)),
        _case("zero-undamped", FP32, psgd_inputs(_SMALL[:1], 3, lambda t: t, damping=0.0), quick=True),
        _case("huge-gradients", FP32, psgd_inputs([(66, 70)] * 2, 2, lambda t: 1e12), quick=True),
        _case("one-huge-in-a-batch", FP32, psgd_inputs(_SMALL[2:], 2, last=1e12), quick=True),
        *(_case("drift-200-steps", dtype, psgd_inputs([(40, 5)], 200, **_SKIPPING)) for dtype in (FP32, BF16)),
        *(_case("whitening", dtype, _whitening) for dtype in (FP32, BF16)),
        *(_case("gpt2-block", dtype, psgd_inputs(_GPT2_BLOCK, 4), "determinism", gpu_gib=12) for dtype in (FP32, BF16)),
        _case("gpt2-block", FP32, psgd_inputs(_GPT2_BLOCK, 4), tf32=True, gpu_gib=12),
    ),
)
