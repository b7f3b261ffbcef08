"""`chunk_kda` across ranks.

A run of tokens takes the state S to M S + B. Each rank finds the M and B of its last sequence, one all-gather shares
them, and each rank composes those before it into the state that it starts from. The state's gradient goes the other
way by dS -> M^T dS + B', with the same M. No rank waits for another's scan.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..no_backward import refuse_tangents
from .compose import compose
from .context import CPContext, without_padding
from .prepare import FOR_FORWARD, prepare
from .problem import Problem
from .routes import with_chunk_kernels
from .runs import forward, gradients, planner, run
from .validate import check_tensors
from .walks import scan_map, scan_outputs

_INPUTS = Problem._fields.index("initial_state")  # Those before it have gradients.


def _sending_forward(p: Problem, added: Any, identity: Any, carried: Any) -> Sequence[Any]:
    p = with_chunk_kernels(p)
    x = prepare(p, chunks := p.chunks(), FOR_FORWARD)
    scan_map(p, chunks, x, added, identity, carried)
    p.plan.pause()
    return scan_outputs(p, chunks, x)


_FORWARD = planner(_sending_forward)


def _new_map(p: Problem) -> Tensor:
    """[HV, K, V + K]: B beside M."""
    _, _, _, HV, K, V = p.sizes
    return p.q.new_zeros((HV, K, V + K), dtype=torch.float32)


def _exchange(own: Tensor, group: Any, path: range, state: Tensor | None) -> None:
    """Share the maps, and set `state` to what those on `path` make of a zero state. Ranks count from this one."""
    maps = own.new_empty((dist.get_world_size(group), *own.shape))
    dist.all_gather(list(maps), own, group)
    if state is not None:
        rank = dist.get_rank(group)
        state.copy_(compose(maps, range(rank + path.start, rank + path.stop, path.step)))


def _with_start(p: Problem, start: Tensor | None) -> Problem:
    if start is None:
        return p
    initial = p.new_state(True).zero_()
    initial[0] = start
    return p._replace(initial_state=initial)


class _AcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, p: Problem, cp: CPContext, *inputs: Tensor | None) -> Tensor:
        (*_, K, V), own = p.sizes, _new_map(p)
        if cp.pre_num_ranks:
            p = p._replace(initial_state=p.new_state(True).zero_())
        start = None if p.initial_state is None else p.initial_state[0]

        def exchange() -> None:
            _exchange(own, cp.group, range(-cp.pre_num_ranks, 0), start)

        passes_on = bool(cp.pre_num_ranks and cp.post_num_ranks and p.sequences == 1)  # Only then is M of use.
        if cp.post_num_ranks:
            identity = torch.eye(K, dtype=torch.float32, device=own.device).expand(1, len(own), K, K)
            of_M = (identity, own[None, ..., V:]) if passes_on else (None, None)
            o, _ = run(_FORWARD, p, cp.cu_seqlens_cpu, (own[None, ..., :V], *of_M), exchange)
        else:
            exchange()
            o, _ = forward(p, cp.cu_seqlens_cpu, True)
        kept = (start, own[..., V:] if passes_on else None)
        ctx.save_for_backward(*inputs, *(None if x is None else x.clone() for x in kept))
        ctx.cp, ctx.rest = cp, p._replace(initial_state=None)[_INPUTS:]
        return o

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, start, M = ctx.saved_tensors
        p, cp = _with_start(Problem(*inputs, *ctx.rest), start), ctx.cp
        own, V = _new_map(p), p.v.shape[3]
        d_final = p.new_state(True).zero_() if cp.post_num_ranks else None
        if M is not None:
            own[..., V:] = M.mT

        def exchange() -> None:
            _exchange(own, cp.group, range(cp.post_num_ranks, 0, -1), None if d_final is None else d_final[-1])

        if cp.pre_num_ranks:
            found = gradients(p, do, d_final, own[None, ..., :V], exchange)
        else:
            exchange()
            found = gradients(p, do, d_final)
        return None, None, *(x if needed else None for x, needed in zip(found, ctx.needs_input_grad[2:], strict=False))


def _checked(p: Problem, cp: CPContext, wants_states: bool) -> Problem:
    refused = {
        "initial_state": p.initial_state is not None,
        "output_final_state": p.output_final_state,
        "return_intermediate_states": wants_states,
        "ssm_state_indices, inplace_final_state or out": p.serving,
        "has_initial_state": p.has_initial_state is not None,
    }
    for name, given in refused.items():
        if given:
            raise NotImplementedError(f"cp_context cannot be combined with {name}")
    if p.q.shape[:2] != (1, tokens := int(cp.cu_seqlens_cpu[-1])):
        raise ValueError(f"q: expected this rank's part of the pack, [B=1, T={tokens}, H, K], got {list(p.q.shape)}")
    p = p._replace(cu_seqlens=cp.cu_seqlens.to(p.q.device), state_v_first=False)
    check_tensors(p, True)
    return p


def across_ranks(p: Problem, context: object, wants_states: bool, use_graph: bool) -> Tensor:
    """o for this rank's tokens."""
    cp = without_padding(context, use_graph)
    p = _checked(p, cp, wants_states)
    refuse_tangents("chunk_kda", p.tensors)
    return _AcrossRanks.apply(p, cp, *p[:_INPUTS])
