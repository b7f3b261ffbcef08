"""One step: choose the owners, and go through rounds of gather, step and scatter."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...launch import on_device_of
from ...meshes import local
from ..batches import Active, alike, apply_updates, fits, momentum_factor, run_batch
from ..draws import Key
from ..elementwise import blend
from ..state import factor_names, positions_on
from ..step import State
from .traffic import Parcel, Post

ROUND_ELEMENTS = 2**25  # An owner takes parameters of about this many elements at once, which bounds its memory.
_PASSES = 256  # what an element's passes through memory cost, in the time of one multiply-add on tensor cores
States = Mapping[Tensor, dict[str, Any]]


def _cost(p: Tensor, state: Mapping[str, Any]) -> int:
    dense = [len(state[name]) for name in factor_names(p, "Q") if state[name].ndim == 2]
    return p.numel() * (_PASSES + sum(dense)) + sum(n**3 for n in dense)


def rounds(costs: Sequence[int], sizes: Sequence[int], ranks: int) -> list[dict[int, int]]:
    """For each round, the owner of each of its jobs. The dearest job goes first, to the rank with the least so far."""
    load, held, turn = [0] * ranks, [0] * ranks, [0] * ranks
    found: dict[int, dict[int, int]] = defaultdict(dict)
    for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
        owner = load.index(min(load))
        if held[owner] and held[owner] + sizes[job] > ROUND_ELEMENTS:
            held[owner], turn[owner] = 0, turn[owner] + 1
        load[owner], held[owner] = load[owner] + costs[job], held[owner] + sizes[job]
        found[turn[owner]][job] = owner
    return [found[i] for i in sorted(found)]


def _advance_momentum(x: Active, state: Mapping[str, Any]) -> None:
    """On this rank's shard, with the owner's kernel, so that the momentum need not travel back."""
    momentum, grad = local(state["momentum"]), local(x.grad)
    if momentum.numel():
        grad, dense = (-grad if x.group.get("maximize") else grad).contiguous(), momentum.contiguous()
        with on_device_of(dense):
            blend(grad[None], dense[None], momentum_factor(x, state), None, 0.0, True, Key(0, 0, dense))
        momentum.copy_(dense)


def _round(post: Post, jobs: Sequence[tuple[Active, int]], states: States) -> None:
    like = local(jobs[0][0].p)
    wholes: dict[tuple[int, str], Tensor] = {}  # by position and name, of what this rank owns

    def stacked(members: Sequence[Active], name: str, shape: Sequence[int]) -> Tensor:
        batch = like.new_empty((len(members), *shape))
        wholes.update({(x.position, name): row for x, row in zip(members, batch, strict=True)})
        return batch

    def parcel(x: Active, owner: int, name: str, shard: Any, part: Tensor | None = None) -> Parcel:
        part = local(shard) if part is None else part
        return Parcel(part, shard.shape, shard.placements, owner, wholes.get((x.position, name)))

    batches = []
    for members in alike([x for x, owner in jobs if owner == post.members.own], states):
        p = members[0].p
        factors = [stacked(members, name, states[p][name].shape) for name in factor_names(p, "Q")]
        bounds = [torch.stack([states[x.p][name] for x in members]) for name in factor_names(p, "L")]
        state = State(stacked(members, "momentum", p.shape), factors, bounds)
        batches.append((members, stacked(members, "grad", p.shape), state))
    kept = [parcel(x, owner, n, states[x.p][n]) for x, owner in jobs for n in ("momentum", *factor_names(x.p, "Q"))]
    post.gather([*(parcel(x, owner, "grad", x.grad) for x, owner in jobs), *kept])

    for members, grads, state in batches:
        b, positions = momentum_factor(members[0], states[members[0].p]), [x.position for x in members]
        results = {"update": run_batch(members, grads, state, positions_on(like, positions), b)}
        for name, batch in (results | dict(zip(factor_names(members[0].p, "L"), state.L, strict=True))).items():
            wholes.update({(position, name): row for position, row in zip(positions, batch, strict=True)})

    fitted = [(x, owner) for x, owner in jobs if fits(x.group)]
    updates = [parcel(x, owner, "update", x.p, torch.empty_like(local(x.p))) for x, owner in jobs]
    post.scatter(
        [*updates, *(parcel(x, owner, n, states[x.p][n]) for x, owner in fitted for n in factor_names(x.p, "Q"))]
    )
    if places := [(x, name) for x, _ in fitted for name in factor_names(x.p, "L")]:
        zero = like.new_zeros((), dtype=torch.float64)
        shared = torch.stack([wholes.get((x.position, name), zero) for x, name in places])
        post.members.all_reduce(shared)
        torch._foreach_copy_([states[x.p][name] for x, name in places], shared.unbind())
    for (x, _), update in zip(jobs, updates, strict=True):
        _advance_momentum(x, states[x.p])
        apply_updates([local(x.p)], [update.part], x.group)
        torch.autograd.graph.increment_version(x.p)


def step_sharded(active: Sequence[Active], states: States) -> None:
    """Step DTensor parameters, whose gradients are placed as they are."""
    together: dict[tuple[Any, torch.dtype], list[Active]] = defaultdict(list)
    for x in active:
        together[x.p.device_mesh, x.p.dtype].append(x)  # type: ignore[attr-defined]
    for (mesh, _), members in together.items():
        post = Post(mesh)
        costs, sizes = [_cost(x.p, states[x.p]) for x in members], [x.p.numel() for x in members]
        for owners in rounds(costs, sizes, post.members.count):
            _round(post, [(members[job], owner) for job, owner in owners.items()], states)
