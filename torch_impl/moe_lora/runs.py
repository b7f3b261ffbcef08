"""Running the forward and the backward on real tensors, through their plans."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..plan import Planner, plan_for
from .backward import backward
from .forward import Saved, forward, new_saved
from .operands import Operands
from .trace import Trace

_COUNT = len(Operands._fields)
# The axes of tokens and of places: in the first three operands, and for the backward in `Saved` and in dy.
_VARYING = dict.fromkeys((0, 1, 2, *range(_COUNT + 1, _COUNT + 5)), (0,)) | {_COUNT: (1,)}


def _forward(buffers: Sequence[Any], options: Any) -> Sequence[Any]:
    x, (alphas, keep, trace) = Operands(*buffers), options
    saved = new_saved(x, keep, torch.float32 if trace else None)
    return [forward(x, alphas, saved, trace), *(saved if keep else ())]


def _backward(buffers: Sequence[Any], options: Any) -> Sequence[Any]:
    alphas, wanted, trace = options
    found = backward(Operands(*buffers[:_COUNT]), alphas, Saved(*buffers[_COUNT:-1]), buffers[-1], wanted, trace)
    return [found[name] for name in wanted]


def _run(
    planner: Planner, x: Operands, further: Sequence[Tensor], alphas: Sequence[float], asked: Any, trace: Trace | None
) -> list[Tensor]:
    if not all(map(math.isfinite, alphas)):
        raise ValueError(f"lora_alpha: expected a finite number, got {next(x for x in alphas if not math.isfinite(x))}")
    tensors = [x.input_data, x.expert_ids.contiguous(), *x[2:], *further]
    return plan_for(planner, tensors, (tuple(alphas), asked, trace), _VARYING, once=trace is not None).run(tensors)


def outputs(x: Operands, alphas: Sequence[float], keep: bool, trace: Trace | None = None) -> list[Tensor]:
    """y, and with `keep` the fields of `Saved`. For a trace, gate and up are kept in fp32."""
    return _run(_forward, x, (), alphas, keep, trace)


def gradients(
    x: Operands,
    alphas: Sequence[float],
    saved: Sequence[Tensor],
    dy: Tensor,
    wanted: Sequence[str],
    trace: Trace | None = None,
) -> list[Tensor]:
    """Those of the operands that are named in `wanted`, in that order."""
    dy = dy if dy.stride(1) == 1 else dy.contiguous()  # as after y.sum(). It is read 3k times, in wide loads.
    return _run(_backward, x, (*saved, dy), alphas, tuple(wanted), trace)
