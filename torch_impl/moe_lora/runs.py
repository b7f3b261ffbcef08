"""Running the forward and the backward on real tensors, through their plans."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arguments import finite_number
from ..plan import Planner, plan_for
from . import hopper
from .backward import backward
from .forward import Saved, forward, new_saved
from .operands import Operands, Projection, Rows
from .paths import forced, path_for
from .trace import Trace

_COUNT = len(Operands._fields)
# The axes of tokens and of places: in the first three operands, and for the backward in `Saved` and in dy.
_VARYING = dict.fromkeys((0, 1, 2, *range(_COUNT + 1, _COUNT + 5)), (0,)) | {_COUNT: (1,)}


def _forward(buffers: Sequence[Any], options: Any) -> Sequence[Any]:
    x, (alphas, keep, trace, name) = Operands(*buffers), options
    path = path_for(x, name)
    # A trace shows gate and up as the activation read them, which is in fp32 unless the CUDA kernel ran.
    rounded = path.cuda and hopper.takes_project(
        Rows(x.input_data[None]), [Projection(W) for W in (x.gate_proj, x.up_proj)]
    )
    saved = new_saved(x, keep, torch.float32 if trace and not rounded else None)
    return [forward(x, path, alphas, saved, trace), *(saved if keep else ())]


def _backward(buffers: Sequence[Any], options: Any) -> Sequence[Any]:
    x, (alphas, wanted, trace, name) = Operands(*buffers[:_COUNT]), options
    found = backward(x, path_for(x, name), alphas, Saved(*buffers[_COUNT:-1]), buffers[-1], wanted, trace)
    return [found[name] for name in wanted]


def _run(
    planner: Planner, x: Operands, further: Sequence[Tensor], alphas: Sequence[float], asked: Any, trace: Trace | None
) -> list[Tensor]:
    options = (tuple(finite_number("lora_alpha", alpha) for alpha in alphas), asked, trace, forced())
    tensors = [x.input_data, x.expert_ids.contiguous(), *x[2:], *further]
    return plan_for(planner, tensors, options, _VARYING, once=trace is not None).run(tensors)


def outputs(x: Operands, alphas: Sequence[float], keep: bool, trace: Trace | None = None) -> list[Tensor]:
    """Return y, and with `keep` the fields of `Saved`."""
    return _run(_forward, x, (), alphas, keep, trace)


def gradients(
    x: Operands,
    alphas: Sequence[float],
    saved: Sequence[Tensor],
    dy: Tensor,
    wanted: Sequence[str],
    trace: Trace | None = None,
) -> list[Tensor]:
    """Return the gradients of the operands that are named in `wanted`, in that order."""
    dy = dy if dy.stride(1) == 1 else dy.contiguous()  # as after y.sum(). It is read 3k times, in wide loads.
    return _run(_backward, x, (*saved, dy), alphas, tuple(wanted), trace)
