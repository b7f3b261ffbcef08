"""One step: choose the owners, and go through rounds of gather, step and scatter."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor

from ...meshes import local
from ..active import Active, balance, balances, fits, form_of, momentum_factor, settings_of
from ..schedule import Launchers, Schedule, addresses_of, records
from ..state import ParameterState, factor_names
from ..stepper import States
from .traffic import Parcel, Post

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

ROUND_ELEMENTS = 2**26  # An owner takes parameters of about this many elements at once, which bounds its memory.
_PASSES = 256  # what an element's passes through memory cost, in the time of one multiply-add on tensor cores


def _cost(p: Tensor, state: ParameterState) -> int:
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


class _Job(NamedTuple):
    """One parameter in a round."""

    x: Active
    state: ParameterState
    owner: int
    grad: Parcel
    momentum: Parcel
    factors: list[Parcel]


def _job(x: Active, state: ParameterState, owner: int, post: Post) -> _Job:
    def parcel(shard: "DTensor") -> Parcel:
        part = shard.to_local()
        whole = part.new_empty(shard.shape) if owner == post.members.own else None
        return Parcel(part, shard.shape, shard.placements, owner, whole)

    factors = [parcel(state[name]) for name in factor_names(x.p, "Q")]
    return _Job(x, state, owner, parcel(cast("DTensor", x.grad)), parcel(state["momentum"]), factors)


def _whole(parcel: Parcel) -> Tensor:
    assert parcel.whole is not None
    return parcel.whole


def step_owned(jobs: Sequence[_Job], launchers: Launchers) -> list[Tensor]:
    """Step the gathered states, and return the updates: each is what a parameter of zeros becomes at a rate of -1."""
    if not jobs:
        return []
    updates, tensors, settings = [], [], []
    for x, state, _, grad, momentum, factors in jobs:
        # The gradient is read before the update is written, so its memory serves for both.
        updates.append(_whole(grad) if x.grad.dtype == x.p.dtype else torch.zeros_like(_whole(momentum)))
        bounds = [state[name] for name in factor_names(x.p, "L")]
        tensors += [updates[-1], *map(_whole, (grad, momentum, *factors)), *bounds]
        settings.append(settings_of(x.position, state["step"], x.group)._replace(kept_share=0.0, lr=-1.0))
    schedule = Schedule([form_of(job.x, job.state) for job in jobs], tensors, launchers)
    schedule.run(tensors, addresses_of(tensors), records(settings))
    for job in jobs:
        if balances(job.x):
            balance([_whole(Q) for Q in job.factors])
    return updates


def _share_bounds(post: Post, fitted: Sequence[_Job]) -> None:
    owners, bounds = zip(
        *((job.owner, job.state[name]) for job in fitted for name in factor_names(job.x.p, "L")), strict=True
    )
    zero = torch.zeros_like(bounds[0])
    shared = torch.stack([L if owner == post.members.own else zero for owner, L in zip(owners, bounds, strict=True)])
    post.members.all_reduce(shared)
    torch._foreach_copy_(bounds, shared.unbind())


def _step_shards(jobs: Sequence[_Job], updates: Sequence[Tensor]) -> None:
    """Step this rank's shards of the parameters. It advances those of the momentum too, which need not travel back."""
    alike: dict[tuple[int, int], list[int]] = defaultdict(list)
    for i, job in enumerate(jobs):
        alike[id(job.x.group), job.state["step"]].append(i)
    for (_, step), indices in alike.items():
        group, params = jobs[indices[0]].x.group, [local(jobs[i].x.p) for i in indices]
        grads = [jobs[i].grad.part.to(jobs[i].x.p.dtype) for i in indices]
        targets = torch._foreach_neg(grads) if group.get("maximize") else grads
        torch._foreach_lerp_([jobs[i].momentum.part for i in indices], targets, 1 - momentum_factor(step, group))
        lr = float(group["lr"])
        if group["weight_decay"]:
            torch._foreach_mul_(params, 1 - lr * float(group["weight_decay"]))
        torch._foreach_add_(params, [updates[i] for i in indices], alpha=-lr)
    torch.autograd.graph.increment_version([job.x.p for job in jobs])


def _round(post: Post, jobs: Sequence[_Job], launchers: Launchers) -> None:
    post.gather([parcel for job in jobs for parcel in (job.grad, job.momentum, *job.factors)])
    wholes = iter(step_owned([job for job in jobs if job.owner == post.members.own], launchers))
    updates = [
        job.grad._replace(
            part=job.momentum.part.new_empty(job.momentum.part.shape),
            whole=next(wholes) if job.owner == post.members.own else None,
        )
        for job in jobs
    ]
    fitted = [job for job in jobs if fits(job.x.group)]
    post.scatter([*updates, *(Q for job in fitted for Q in job.factors)])
    if fitted:
        _share_bounds(post, fitted)
    _step_shards(jobs, [update.part for update in updates])


def step_sharded(active: Sequence[Active], states: States, launchers: Launchers) -> None:
    """Step DTensor parameters, whose gradients are placed as they are."""
    together: dict[DeviceMesh, list[Active]] = defaultdict(list)
    for x in active:
        together[cast("DTensor", x.p).device_mesh].append(x)
    for mesh, members in together.items():
        post = Post(mesh)
        costs, sizes = [_cost(x.p, states[x.p]) for x in members], [x.p.numel() for x in members]
        for owners in rounds(costs, sizes, post.members.count):
            _round(
                post, [_job(members[i], states[members[i].p], owner, post) for i, owner in owners.items()], launchers
            )
