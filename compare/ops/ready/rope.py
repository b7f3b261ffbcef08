"""`rope`, with the signature of transformers' `apply_rotary_pos_emb`."""

from collections.abc import Callable

import torch
from torch import Tensor

from jax_ref import ready as reference

from ...declare import Draw, Inputs
from ..naming import BF16, DTYPES, FP16, FP32
from . import spaces
from .declaring import in_each_dtype, in_fp32, past_32_bits, ready


def _inputs(B: int, T: int, heads: tuple[int, int], D: int, own_positions: bool = False) -> Callable[[Draw], Inputs]:
    def draw_inputs(draw: Draw) -> Inputs:
        q, k = (draw.normal(B, T, H, D).transpose(1, 2) for H in heads)  # as a projection leaves them
        starts = draw.integers(B if own_positions else 1, 1, high=100_000)
        positions, turns = starts + torch.arange(T, device=draw.device), torch.arange(0, D, 2, device=draw.device)
        angles = (positions[..., None] * 1e4 ** (-turns.double() / D)).repeat(1, 1, 2)
        return {"q": q, "k": k, "cos": angles.cos().to(draw.dtype), "sin": angles.sin().to(draw.dtype)}

    return draw_inputs


def _huge_batch(draw: Draw) -> Inputs:
    """It is dense, since there is no room to find out whether a kernel refuses other strides."""
    tables = _inputs(1, 128, (1, 1), 128)(draw)
    return tables | {"q": draw.normal(4097, 32, 128, 128), "k": draw.normal(4097, 2, 128, 128)}


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    halves = [x.chunk(2, -1) for x in (q, k)]
    return tuple(
        x * cos[:, None] + torch.cat([-b, a], -1) * sin[:, None] for x, (a, b) in zip((q, k), halves, strict=True)
    )


ROPE = ready(
    "rope",
    _rope,
    summary="rope(q, k, cos, sin), as transformers' apply_rotary_pos_emb",
    reference=reference.rope,
    plain=in_fp32(_rope),
    outputs=("q_out", "k_out"),
    axes=dict.fromkeys(("q", "k", "q_out", "k_out"), ("batch", "head", "token", "channel")),
    differentiable=("q", "k"),
    mutates=("q", "k", "dq_out", "dk_out"),  # Liger turns all four in place.
    cases=(
        *in_each_dtype("grouped", _inputs(2, 9, (6, 3), 80), BF16, FP32, every_check=True),
        *in_each_dtype("own-positions", _inputs(3, 7, (4, 4), 64, own_positions=True), FP16),
        *in_each_dtype("one-token", _inputs(3, 1, (8, 1), 128, own_positions=True)),
        *in_each_dtype("llama-heads", _inputs(1, 3, (32, 8), 128), *DTYPES),
        *in_each_dtype("long", _inputs(1, 4096, (8, 2), 128), gpu_gib=2),
        past_32_bits(_huge_batch, "batch", 1, gpu_gib=60),
        spaces.ROPE,
    ),
)
