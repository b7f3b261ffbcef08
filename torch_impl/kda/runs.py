"""Running a `Problem` on real tensors: find its plan, check what only its values show, and launch."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..arguments import INTEGERS, expect, first_overlap, refuse_overlap, refuse_self_overlap
from ..launch import aligned
from ..plan import Plan, Planner, plan_for
from . import routes
from .ahead import lengths_change, routes_at_any_length
from .backward import backward
from .paths import forced
from .problem import Problem
from .recurrent import recurrent
from .sequences import check_bounds
from .validate import check_tensors


def planner(launcher: Callable[..., Sequence[Any]], chunked: bool = True) -> Planner:
    """`launcher` takes a checked problem, and then any further tensors."""

    @functools.wraps(launcher)
    def plan(buffers: Sequence[Any], options: Any) -> Sequence[Any]:
        p = Problem.of(buffers, options[0])._replace(paths=options[1])
        check_tensors(p, chunked)
        if p.in_place:
            refuse_self_overlap("initial_state", p.initial_state)
        return launcher(p, *buffers[len(p.tensors) :])

    return plan


_FORWARD = {True: planner(routes.forward), False: planner(recurrent, chunked=False)}
_BACKWARD = planner(lambda p, *further: backward(routes.with_chunk_kernels(p), *further))
_NAMES: Any = Problem._make(Problem._fields)
_READ_DENSELY = list(map(_NAMES.tensors.index, ("A_log", "dt_bias", "cu_seqlens", "accepted", "has_initial_state")))
_PUBLIC_NAMES = {"slots": "ssm_state_indices", "accepted": "num_accepted_tokens"}
_BESIDE_THE_POOL = [_PUBLIC_NAMES.get(name, name) for name in _NAMES.tensors if name != "initial_state"]
_POOL = _NAMES.tensors.index("initial_state")
# The axes that count tokens or sequences, so that a new length needs no new plan. The backward has do and d_final too.
_BY_TOKEN = ("q", "k", "v", "g", "beta", "out")
_BY_SEQUENCE = ("initial_state", "cu_seqlens", "slots", "accepted", "has_initial_state")
_AXES = dict.fromkeys(_BY_TOKEN, (0, 1)) | dict.fromkeys(_BY_SEQUENCE, (0,))
_LENGTHS = {_NAMES.tensors.index(name): axes for name, axes in _AXES.items()}
_LENGTHS_OF_BACKWARD = _LENGTHS | {len(_NAMES.tensors): (0, 1), len(_NAMES.tensors) + 1: (0,)}
_ROUTES = {_FORWARD[True]: routes.forward_route, _BACKWARD: routes.backward_route}


def _plan(planned: Planner, p: Problem, tensors: Sequence[Tensor | None]) -> Plan:
    varying, paths = _LENGTHS_OF_BACKWARD if planned is _BACKWARD else _LENGTHS, forced()
    plan = plan_for(planned, tensors, (p.options, paths), varying)
    if planned in _ROUTES and p.q.is_cuda and not paths and lengths_change(planned, plan, p):
        for route in routes_at_any_length(p, _ROUTES[planned]):
            with contextlib.suppress(NotImplementedError):  # After a failed build, a CUDA path refuses.
                plan_for(planned, tensors, (p.options, route), varying)
    return plan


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
    plan = _plan(planned, p, tensors)
    if p.cu_seqlens is not None:
        if on_host is not None:
            expect("cu_seqlens_cpu", on_host, ["N+1"], {"N+1": p.sequences + 1}, INTEGERS, None)
            check_bounds(on_host, p.q.shape[1])
        elif not (p.serving and p.q.is_cuda):  # Serving never waits for the GPU. The kernels clamp the values.
            check_bounds(p.cu_seqlens, p.q.shape[1])
    return plan.run(tensors, meanwhile)


def _writes_out_directly(p: Problem, out: Tensor) -> bool:
    """Whether the kernels can write o to `out`. They need it dense, and read their inputs while they write."""
    return out.is_contiguous() and out.data_ptr() % 16 == 0 and first_overlap(out, p.tensors[:-1]) is None


def forward(p: Problem, on_host: Tensor | None, chunked: bool) -> tuple[Tensor, Tensor]:
    """o, and the final state: one with no elements if it is not wanted."""
    if p.in_place and p.initial_state is not None:
        others = p.tensors[:_POOL] + p.tensors[_POOL + 1 :]
        if first_overlap(p.initial_state, others) is not None:
            refuse_overlap("initial_state", p.initial_state, dict(zip(_BESIDE_THE_POOL, others, strict=True)))
    if p.out is None or _writes_out_directly(p, p.out):
        o, final = run(_FORWARD[chunked], p, on_host)
        return o, final
    check_tensors(p, chunked)
    refuse_self_overlap("out", p.out)
    apart = torch.empty_like(p.out, memory_format=torch.contiguous_format)
    o, final = run(_FORWARD[chunked], p._replace(out=apart), on_host)
    return p.out.copy_(o), final


def gradients(
    p: Problem,
    do: Tensor,
    d_final: Tensor | None,
    sent: Tensor | None = None,
    meanwhile: Callable[[], None] | None = None,
) -> list[Tensor]:
    """Of q, k, v, g, beta, A_log, dt_bias and the initial state; no elements for an absent input."""
    if not aligned(do) and any(routes.PATHS[name].needs_aligned_rows for name in routes.backward_route(p)):
        do = do.clone(memory_format=torch.contiguous_format)
    tensors = [*_tensors(p), do, d_final, sent]
    found = _plan(_BACKWARD, p, tensors).run(tensors, meanwhile)
    if found[0].shape != p.q.shape:  # dq and dk have a head for each value head.
        found[:2] = (x.unflatten(2, (p.q.shape[2], -1)).sum(3) for x in found[:2])
    return found
