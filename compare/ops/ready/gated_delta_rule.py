"""`gated_delta_rule`, with the signature of fla's `chunk_gated_delta_rule`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jax_ref import ready as reference

from ...declare import Carry, Case, Draw, Inputs, Kernel
from ..kda import plain
from ..naming import BF16, DTYPES, FP16, FP32, named
from . import spaces
from .declaring import in_each_dtype, past_32_bits, ready


def _inputs(
    T: int, D: int, B: int = 1, decay: float = 0.1, repeated: bool = False, bounds: tuple[int, ...] = (), **options: Any
) -> Callable[[Draw], Inputs]:
    def draw_inputs(draw: Draw) -> Inputs:
        q, k, v = (draw.normal(B, T, 2, D) for _ in range(3))
        if repeated:  # Nearly identical keys, written at nearly full strength, make the chunk's solve hard.
            k = draw.normal(B, 1, 2, D) + 0.02 * k
        if not options.get("use_qk_l2norm_in_kernel"):
            q, k = (F.normalize(x.float(), dim=-1).to(x.dtype) for x in (q, k))
        g, beta = (
            -decay * F.softplus(draw.normal(B, T, 2, dtype=FP32)),
            draw.uniform(B, T, 2, low=0.9 if repeated else 0),
        )
        inputs = {"q": q, "k": k, "v": v, "g": g, "beta": beta} | options
        if options.get("output_final_state"):
            inputs["initial_state"] = draw.normal(len(bounds) - 1 if bounds else B, 2, D, D, std=0.5, dtype=FP32)
        return inputs | ({"cu_seqlens": torch.tensor(bounds)} if bounds else {})

    return draw_inputs


def _huge_batch(V: int) -> Callable[[Draw], Inputs]:
    """q and k have more than 2^31 elements. They are drawn with about unit length, which takes no second copy."""

    def draw_inputs(draw: Draw) -> Inputs:
        tokens = (1025, 512, 32)
        q, k = (draw.normal(*tokens, 128, std=128**-0.5) for _ in range(2))
        g = -0.1 * F.softplus(draw.normal(*tokens, dtype=FP32))
        return {"q": q, "k": k, "v": draw.normal(*tokens, V), "g": g, "beta": draw.uniform(*tokens)}

    return draw_inputs


def _as_kda(kda: Kernel, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: object) -> object:
    return kda(q, k, v, g[..., None].expand_as(k), beta, **options)


_AS_IN_A_MODEL: dict[str, Any] = {"use_qk_l2norm_in_kernel": True, "output_final_state": True}
GATED_DELTA_RULE = ready(
    "gated_delta_rule",
    functools.partial(_as_kda, plain.kda_chunk),
    summary="gated_delta_rule(q, k, v, g, beta, scale, initial_state, ...), as fla's chunk_gated_delta_rule",
    reference=reference.gated_delta_rule,
    chunked=reference.gated_delta_rule_in_chunks,
    plain=functools.partial(_as_kda, plain.kda_recurrent),
    outputs=("o", "final_state"),
    output_dtypes={"final_state": FP32},
    axes={
        **dict.fromkeys(("q", "k", "v", "o"), ("batch", "token", "head", "channel")),
        **dict.fromkeys(("g", "beta"), ("batch", "token", "head")),
        **dict.fromkeys(("initial_state", "final_state"), ("sequence", "head", "key", "value")),
    },
    static=("cu_seqlens",),
    carry=Carry("token", "initial_state", "final_state"),
    differentiable=("q", "k", "v", "g", "beta", "initial_state"),
    cases=(
        *in_each_dtype("model", _inputs(140, 64, **_AS_IN_A_MODEL), BF16, FP32, every_check=True),
        *in_each_dtype("long-memory", _inputs(140, 64, decay=0.001, **_AS_IN_A_MODEL)),
        *in_each_dtype("fast-decay", _inputs(140, 64, decay=3, **_AS_IN_A_MODEL)),
        *in_each_dtype("repeated-keys", _inputs(140, 64, decay=0.02, repeated=True, **_AS_IN_A_MODEL), BF16),
        *in_each_dtype("no-state", _inputs(70, 32, B=2, scale=0.5), FP16),
        *in_each_dtype("short-heads-of-128", _inputs(70, 128, **_AS_IN_A_MODEL), *DTYPES),
        # A server pads the table of bounds by repeating its last entry.
        *in_each_dtype("spare-bounds", _inputs(70, 32, bounds=(0, 38, 70, 70, 70), **_AS_IN_A_MODEL), FP32),
        Case(named("heads-of-128", BF16), _inputs(1024, 128, **_AS_IN_A_MODEL), BF16, False, (), gpu_gib=4),
        *in_each_dtype("packed", _inputs(140, 64, bounds=(0, 65, 66, 140), **_AS_IN_A_MODEL)),
        Case(named("model", FP32, tf32=True), _inputs(140, 64, **_AS_IN_A_MODEL), FP32, False, (), tf32=True),
        past_32_bits(_huge_batch(V=16), "batch", 1, gpu_gib=56, name="keys-past-2^31"),
        past_32_bits(_huge_batch(V=128), "batch", 1, gpu_gib=48, gradients=False),
        spaces.GATED_DELTA_RULE,
    ),
)
