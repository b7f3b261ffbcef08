"""An optimizer whose steps happen on the ranks, on DTensors.

The checks drive an ordinary instance on whole parameters. Its `step` is replaced by one that sends the parameters, the
gradients and the groups' options to the ranks, and copies back what became of them.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...declare import Case, Op
from ...declare.drawn import Drawn
from ...row import Kind
from ..conditions import calling_kernel
from ..failure import KernelFailure
from .pieces import Placed, place_of, placed
from .team import Team


class _Piece(NamedTuple):
    values: Tensor
    where: Placed


def _as_piece(x: Any, mesh: tuple[int, ...]) -> Any:
    if hasattr(x, "to_local"):
        return _Piece(x.to_local().detach().clone(), Placed(mesh, tuple(map(place_of, x.placements))))
    return _Piece(x.detach().clone(), Placed(mesh, (None,) * len(mesh))) if isinstance(x, Tensor) else x


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in group.items() if name != "params"}


@dataclass(frozen=True)
class _Step:
    key: int  # of the optimizer, among those that a rank keeps
    options: dict[str, Any]
    groups: list[tuple[dict[str, Any], list[tuple[_Piece, torch.Size, Tensor | None]]]]  # piece, shape and gradient
    tf32: bool
    seed: int

    def __call__(self, kept: dict[Any, Any]) -> tuple[list[Any], list[dict[str, Any]]]:
        mesh, known = kept["mesh"], kept.setdefault((self.key, "params"), [])
        new = []
        for options, members in self.groups[len(known) :]:
            known.append([torch.nn.Parameter(x.where.as_dtensor(x.values, mesh, shape)) for x, shape, _ in members])
            new.append({"params": list(known[-1]), **options})
        for params, (_, members) in zip(known, self.groups, strict=True):
            for p, (x, shape, grad) in zip(params, members, strict=True):
                p.detach().to_local().copy_(x.values)
                p.grad = None if grad is None else x.where.as_dtensor(grad, mesh, shape)
        torch.manual_seed(self.seed)
        drawn = Drawn(Op("", print, print, []), Case("", dict, tf32=self.tf32), mesh.device_type, 0)  # type: ignore[arg-type]
        with calling_kernel(drawn, poison=True):
            if self.key not in kept:
                kept[self.key], new = kept["kernel"](new, **self.options), []
            optimizer = kept[self.key]
            for group in new:
                optimizer.add_param_group(group)
            for group, (options, _) in zip(optimizer.param_groups, self.groups, strict=True):
                group.update(options)
            optimizer.step()
        found = [{"": p, **optimizer.state.get(p, {})} for params in known for p in params]
        pieces = [{name: _as_piece(x, mesh.shape) for name, x in each.items()} for each in found]
        return pieces, [_options(group) for group in optimizer.param_groups]


def _joined(pieces: list[Any]) -> Any:
    return pieces[0].where.join([x.values for x in pieces]) if isinstance(pieces[0], _Piece) else pieces[0]


def _check_copies(index: int, pieces: list[_Piece]) -> None:
    for first, *others in pieces[0].where.copies():
        ours = pieces[first].values
        if odd := [i for i in others if not torch.allclose(pieces[i].values, ours, 0, 0, equal_nan=True)]:
            reason = f"first bad rank {odd[0]}; its copy of this parameter differs from rank {first}'s"
            raise KernelFailure(Kind.RANKS_DISAGREE, reason, f"p{index}").on_ranks(odd)


def on_ranks(drawn: Drawn, team: Team) -> Callable[..., Any]:
    """A stand-in for the op's constructor."""
    declared, keys, constructor = placed(drawn, team.shape, "params", None), itertools.count(), drawn.op.kernel

    def member(p: Tensor, rank: int) -> tuple[_Piece, torch.Size, Tensor | None]:
        fitting = (x % p.ndim if isinstance(x, int) and -p.ndim <= x < p.ndim else None for x in declared.places)
        where = declared._replace(places=tuple(fitting))
        return _Piece(where.cut(p, rank), where), p.shape, None if p.grad is None else where.cut(p.grad, rank)

    @functools.wraps(constructor, updated=())
    def construct(params: Any, **options: Any) -> Any:
        optimizer, key = constructor(params, **options), next(keys)

        def order(rank: int) -> _Step:
            groups = [(_options(x), [member(p, rank) for p in x["params"]]) for x in optimizer.param_groups]
            return _Step(key, options, groups, drawn.case.tf32, torch.initial_seed())

        def step() -> None:
            answers = team.ask([order(rank) for rank in range(drawn.case.ranks)])
            for index, p in enumerate(p for group in optimizer.param_groups for p in group["params"]):
                own = [pieces[index] for pieces, _ in answers]
                _check_copies(index, [each[""] for each in own])
                state = {name: _joined([each[name] for each in own]) for name in own[0] if all(name in x for x in own)}
                p.data.copy_(state.pop(""))
                optimizer.state[p] = state
            for group, changed in zip(optimizer.param_groups, answers[0][1], strict=True):
                group.update(changed)

        optimizer.step = step
        return optimizer

    return construct
