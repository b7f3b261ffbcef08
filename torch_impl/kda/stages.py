"""What the chunkwise kernels compute on the way: every stage for the judge, and the states for a caller."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ..eager import needs_gradient
from .keywords import ignore
from .prepare import FOR_BACKWARD, FOR_TRACE, prepare
from .problem import Problem
from .routes import with_chunk_kernels
from .runs import planner, run
from .sequences import by_token, chunk_counts
from .validate import check_tensors, problem_of, validate
from .walks import scan_outputs, scan_states

_KEYWORDS = inspect.signature(problem_of).parameters
_BLOCKS = ("q_in", "k_in", "k_out", "Aqk", "Akk", "inverse", "W", "U")


def _unscaled(p: Problem) -> Problem:
    """No dtype could hand out the blocks of scaled.py as they are, so fp16 keeps to the Triton kernels.

    The size of the chunks shows in the results, so it must not depend on the card.
    """
    return p if p.q.dtype == torch.float16 else with_chunk_kernels(p)._replace(long_chunks=False)


@planner
def _trace(p: Problem) -> list[Any]:
    p = _unscaled(p)
    chunks = p.chunks()
    x = prepare(p, chunks, FOR_TRACE)
    blocks = [getattr(x, name) for name in _BLOCKS]
    return [*scan_outputs(p, chunks, x), *scan_states(p, chunks, x)[:2], x.scalars, x.decay, x.g, *blocks]


@planner
def _states(p: Problem) -> tuple[Any, ...]:
    p = _unscaled(p)
    chunks = p.chunks()
    return scan_states(p, chunks, prepare(p, chunks, FOR_BACKWARD))[:1]


@torch.no_grad()
def chunk_kda_stages(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> dict[str, Tensor]:
    """Run `chunk_kda`'s forward stage by stage, as its backward does, and return what each stage produced, by name.

    Args:
        q, k, v, g, beta: As in `chunk_kda`.
        options: The keywords of `chunk_kda`, except those for serving.

    Returns:
        The tensors by name. `decay` and `states` have one row for each chunk, [chunks, HV, ...], and `final_state` is
        as `chunk_kda` returns it. The rest are [B, T, HV, ...]. The last axis of `Akk` is the kernels' chunk size.

    Example:
        >>> q, k, v, g = (torch.randn(1, 100, 2, 64, device="cuda") / 8 for _ in range(4))
        >>> inverse = torch_impl.chunk_kda_stages(q, k, v, -g.abs(), torch.rand(1, 100, 2, device="cuda"))["inverse"]
    """
    known = {name: x for name, x in options.items() if name in _KEYWORDS}
    ignore("chunk_kda_stages", {name: x for name, x in options.items() if name not in known})
    p = validate(q=q, k=k, v=v, g=g, beta=beta, **known | {"output_final_state": True})
    if p.serving:
        raise NotImplementedError("chunk_kda_stages does not take ssm_state_indices, inplace_final_state or out")
    o, final_state, states, D, scalars, decay, log_decay, *others = run(_trace, p)
    blocks = dict(zip(_BLOCKS, others, strict=True)) | {"log_decay": log_decay, "strength": scalars[:, :, 0], "D": D}
    blocks["Akk"] = blocks["Akk"] * blocks["strength"][..., None]
    B, T = q.shape[:2]
    stages = {name: by_token(y, B, T, p.cu_seqlens) for name, y in blocks.items()}
    used = sum(chunk_counts(B, T, p.chunk_size, p.cu_seqlens))
    return stages | {"decay": decay[:used], "states": states[:used].mT, "o": o, "final_state": final_state}


@torch.compiler.disable  # The result's shape depends on the values of cu_seqlens.
def intermediate_states(p: Problem, on_host: Tensor | None, every: int) -> Tensor:
    """The state that enters each run of `every` tokens of a sequence: [B, runs, HV, K, V], in q's dtype."""
    check_tensors(p, True)
    if needs_gradient(p.tensors):
        raise NotImplementedError("return_intermediate_states: it has no backward. Call under torch.inference_mode().")
    if p.slots is not None:
        raise NotImplementedError("return_intermediate_states: kerntwin does not implement it with ssm_state_indices")
    if not isinstance(every, int) or every <= 0 or every % p.chunk_size:
        raise ValueError(f"chunk_size: expected a multiple of {p.chunk_size} with intermediate states, got {every}")
    (states,), (B, T) = run(_states, p._replace(out=None, in_place=False), on_host), p.q.shape[:2]
    counts = chunk_counts(B, T, p.chunk_size, p.cu_seqlens if on_host is None or p.cu_seqlens is None else on_host)
    kept = torch.cat([x[:: every // p.chunk_size] for x in states[: sum(counts)].split(counts)])
    kept = (kept if p.state_v_first else kept.mT).to(p.q.dtype).contiguous()
    return kept.unflatten(0, (B, len(kept) // B))
