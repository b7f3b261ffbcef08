"""Running a `Problem` on real tensors: find its plan, check what only its values show, and launch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..arguments import INTEGERS, expect
from ..launch import aligned
from ..plan import Planner, plan_for
from . import hopper
from .backward import backward
from .prepare import FOR_FORWARD, prepare
from .problem import Problem
from .recurrent import recurrent
from .scan import scan_outputs
from .sequences import check_bounds
from .validate import check_tensors


def planner(launcher: Callable[..., Sequence[Any]], chunked: bool = True, may_scale: bool = True) -> Planner:
    """`launcher` takes a checked problem, and then any further tensors."""

    @functools.wraps(launcher)
    def plan(buffers: Sequence[Any], options: Any) -> Sequence[Any]:
        p = Problem.of(buffers, options)
        check_tensors(p, chunked)
        return launcher(hopper.fitted(p) if chunked and may_scale else p, *buffers[len(p.tensors) :])

    return plan


def _chunkwise(p: Problem) -> Sequence[Any]:
    if hopper.takes_forward(p):
        return hopper.forward(p)
    chunks = p.chunks()
    return scan_outputs(p, chunks, prepare(p, chunks, FOR_FORWARD))


_FORWARD = {True: planner(_chunkwise), False: planner(recurrent, chunked=False)}
_BACKWARD = planner(backward)
_NAMES: Any = Problem._make(Problem._fields)
_READ_DENSELY = [_NAMES.tensors.index(name) for name in ("A_log", "dt_bias", "cu_seqlens", "accepted")]


def _tensors(p: Problem) -> list[Any]:
    tensors = [*p.tensors]
    for i in _READ_DENSELY:
        if tensors[i] is not None:
            tensors[i] = tensors[i].contiguous()
    return tensors


def run(
    planned: Planner,
    p: Problem,
    on_host: Tensor | None = None,
    further: Sequence[Tensor | None] = (),
    meanwhile: Callable[[], None] | None = None,
) -> list[Tensor]:
    """`on_host` holds the values of `cu_seqlens`."""
    tensors = [*_tensors(p), *further]
    plan = plan_for(planned, tensors, p.options)
    if p.cu_seqlens is not None:
        if on_host is not None:
            expect("cu_seqlens_cpu", on_host, ["N+1"], {"N+1": p.sequences + 1}, INTEGERS, None)
            check_bounds(on_host, p.q.shape[1])
        elif not (p.serving and p.q.is_cuda):  # Serving never waits for the GPU. The kernels clamp the values.
            check_bounds(p.cu_seqlens, p.q.shape[1])
    return plan.run(tensors, meanwhile)


def forward(p: Problem, on_host: Tensor | None, chunked: bool) -> tuple[Tensor, Tensor]:
    """o, and the final state: one with no elements if it is not wanted."""
    if p.out is None or (p.out.is_contiguous() and p.out.data_ptr() % 16 == 0):
        o, final = run(_FORWARD[chunked], p, on_host)
        return o, final
    check_tensors(p, chunked)
    o, final = forward(p._replace(out=torch.empty_like(p.out, memory_format=torch.contiguous_format)), on_host, chunked)
    return p.out.copy_(o), final


def gradients(
    p: Problem,
    do: Tensor,
    d_final: Tensor | None,
    sent: Tensor | None = None,
    meanwhile: Callable[[], None] | None = None,
) -> list[Tensor]:
    """Of q, k, v, g, beta, A_log, dt_bias and the initial state; no elements for an absent input."""
    if not aligned(do) and hopper.takes_grad_keys(hopper.fitted(p)):
        do = do.clone(memory_format=torch.contiguous_format)
    tensors = [*_tensors(p), do, d_final, sent]
    found = plan_for(_BACKWARD, tensors, p.options).run(tensors, meanwhile)
    if found[0].shape != p.q.shape:  # dq and dk have a head for each value head.
        found[:2] = (x.unflatten(2, (p.q.shape[2], -1)).sum(3) for x in found[:2])
    return found
