"""Running the forward and the backward on real tensors, through their plans."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ahead import is_third_length
from ..arguments import finite_number
from ..plan import Planner, plan_for
from . import hopper
from .backward import backward
from .forward import Saved, forward, new_saved
from .operands import Operands, Projection, Rows
from .paths import forced, path_for, paths_by_length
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


def _layouts(x: Operands) -> Hashable:
    """Return what the kernels depend on, but for T."""
    weights = (None if W is None else (W.dtype, W.shape, W.stride()) for W in x[3:])
    return *((y.dtype, y.shape[1:]) for y in x[:3]), *weights


def _run(
    planner: Planner, x: Operands, further: Sequence[Tensor], alphas: Sequence[float], asked: Any, trace: Trace | None
) -> list[Tensor]:
    options, name = (tuple(finite_number("lora_alpha", alpha) for alpha in alphas), asked, trace), forced()
    tensors = [x.input_data, x.expert_ids.contiguous(), *x[2:], *further]
    plan = plan_for(planner, tensors, (*options, name), _VARYING, once=trace is not None)
    if x.input_data.is_cuda and name is None and trace is None:
        if is_third_length(plan, x.input_data.shape, lambda: (planner, options, _layouts(x))):
            for other in paths_by_length(x):
                with contextlib.suppress(NotImplementedError):  # After a failed build, the CUDA path refuses.
                    plan_for(planner, tensors, (*options, other), _VARYING)
    return plan.run(tensors)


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
