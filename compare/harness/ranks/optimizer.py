"""An optimizer whose steps happen on the ranks, on DTensors.

The checks drive an ordinary instance on whole parameters. Its `step` is replaced by one that sends the parameters, the
gradients and the groups' options to the ranks, and copies back what became of them.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ...declare import BaseOp, Case, Kernel, OptimizerOp
from ...declare.conventions import set_mode
from ...declare.drawn import Drawn
from ...declare.optimizer import Options
from ...row import Kind
from ..conditions import calling_kernel
from ..failure import KernelFailure
from .pieces import Placed, place_of, placed
from .team import Team


class _Piece(NamedTuple):
    """One rank's part of a tensor."""

    values: Tensor
    where: Placed


class _SentParam(NamedTuple):
    """What a rank gets of one parameter before a step."""

    piece: _Piece
    shape: torch.Size  # of the whole
    grad: Tensor | None  # the same piece of the gradient


class _SentGroup(NamedTuple):
    options: Options
    params: list[_SentParam]


class _SteppedParam(NamedTuple):
    """What a rank has of one parameter after a step."""

    piece: _Piece
    state: dict[str, object]  # Each tensor in it is a `_Piece`.


class _Answer(NamedTuple):
    params: list[_SteppedParam]
    group_options: list[Options]  # A step may change these, as one that counts itself there does.


def _as_piece(x: Tensor, mesh: tuple[int, ...]) -> _Piece:
    """Copy a DTensor's local part. A plain tensor counts as replicated."""
    if hasattr(x, "to_local") and hasattr(x, "placements"):
        return _Piece(x.to_local().detach().clone(), Placed(mesh, tuple(map(place_of, x.placements))))
    return _Piece(x.detach().clone(), Placed(mesh, (None,) * len(mesh)))


def _options_of(group: Options) -> Options:
    return {name: x for name, x in group.items() if name != "params"}


@dataclass(frozen=True)
class _StepOrder:
    """The order that has a rank take one step. It is called with what that rank keeps from one order to the next."""

    key: int  # It tells this optimizer from the others that the rank keeps.
    options: Options  # for the constructor
    groups: list[_SentGroup]
    tf32: bool
    seed: int

    def _load_params(self, kept: dict[Any, Any]) -> list[Options]:
        """Give the rank's parameters the values and gradients that were sent. Return the groups that are new to it."""
        mesh, known = kept["mesh"], kept.setdefault((self.key, "params"), [])
        new_groups = []
        for group in self.groups[len(known) :]:
            dtensors = [sent.piece.where.as_dtensor(sent.piece.values, mesh, sent.shape) for sent in group.params]
            known.append([torch.nn.Parameter(x) for x in dtensors])
            new_groups.append({"params": list(known[-1]), **group.options})
        for params, group in zip(known, self.groups, strict=True):
            for param, (piece, shape, grad) in zip(params, group.params, strict=True):
                param.detach().to_local().copy_(piece.values)
                param.grad = None if grad is None else piece.where.as_dtensor(grad, mesh, shape)
        return new_groups

    def __call__(self, kept: dict[Any, Any]) -> _Answer:
        mesh, constructor = kept["mesh"], kept["kernel"]
        new_groups = self._load_params(kept)
        torch.manual_seed(self.seed)
        # A rank has neither the op nor the case. The conditions of a call depend only on the device and on tf32.
        case = Case("", lambda draw: {}, tf32=self.tf32)
        with calling_kernel(Drawn(BaseOp("", constructor, constructor, []), case, mesh.device_type, 0), poison=True):
            if self.key in kept:
                for group in new_groups:
                    kept[self.key].add_param_group(group)
            else:
                kept[self.key] = constructor(new_groups, **self.options)
            optimizer = kept[self.key]
            for group, sent in zip(optimizer.param_groups, self.groups, strict=True):
                group.update(sent.options)
            set_mode(optimizer, training=True)
            optimizer.step()
        stepped = []
        for param in itertools.chain.from_iterable(kept[self.key, "params"]):
            entries = optimizer.state.get(param, {}).items()
            state = {name: _as_piece(x, mesh.shape) if isinstance(x, Tensor) else x for name, x in entries}
            stepped.append(_SteppedParam(_as_piece(param, mesh.shape), state))
        return _Answer(stepped, [_options_of(group) for group in optimizer.param_groups])


def _joined(pieces: Sequence[_Piece]) -> Tensor:
    return pieces[0].where.join([piece.values for piece in pieces])


def _joined_state(states: Sequence[dict[str, object]]) -> dict[str, object]:
    """Join the entries that every rank's state has. One that is not a tensor is taken from the first rank."""
    joined: dict[str, object] = {}
    for name, first in states[0].items():
        if all(name in state for state in states):
            pieces = [piece for state in states if isinstance(piece := state[name], _Piece)]
            joined[name] = _joined(pieces) if isinstance(first, _Piece) else first
    return joined


def _check_copies(index: int, pieces: Sequence[_Piece]) -> None:
    """Ranks that hold the same piece of a parameter must agree on it exactly."""
    for first, *others in pieces[0].where.copies():
        expected = pieces[first].values
        differing = [rank for rank in others if not torch.allclose(pieces[rank].values, expected, 0, 0, equal_nan=True)]
        if differing:
            reason = f"first bad rank {differing[0]}; its copy of this parameter differs from rank {first}'s"
            raise KernelFailure(Kind.RANKS_DISAGREE, reason, f"p{index}").on_ranks(differing)


def _copy_back(optimizer: Optimizer, answers: Sequence[_Answer]) -> None:
    """Give the ordinary instance the parameters, the state and the options that the ranks have after their step."""
    for index, param in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        pieces = [answer.params[index].piece for answer in answers]
        _check_copies(index, pieces)
        param.data.copy_(_joined(pieces))
        optimizer.state[param] = _joined_state([answer.params[index].state for answer in answers])
    for group, options in zip(optimizer.param_groups, answers[0].group_options, strict=True):
        group.update(options)


def _sent(param: Tensor, declared: Placed, rank: int) -> _SentParam:
    """Cut out a rank's piece. A parameter that lacks the declared axis is replicated."""
    has_axis = range(-param.ndim, param.ndim)
    places = tuple(x % param.ndim if isinstance(x, int) and x in has_axis else None for x in declared.places)
    where = declared._replace(places=places)
    grad = None if param.grad is None else where.cut(param.grad, rank)
    return _SentParam(_Piece(where.cut(param, rank), where), param.shape, grad)


def on_ranks(drawn: Drawn[OptimizerOp], team: Team) -> Kernel:
    """Make a stand-in for the op's constructor. The optimizers that it builds take their steps on the team's ranks."""
    declared, constructor = placed(drawn, team.shape, "params", None), drawn.op.kernel
    keys = itertools.count()

    @functools.wraps(constructor, updated=())
    def construct(params: ParamsT, **options: object) -> Optimizer:
        optimizer, key = constructor(params, **options), next(keys)

        def order(rank: int) -> _StepOrder:
            groups = [
                _SentGroup(_options_of(group), [_sent(param, declared, rank) for param in group["params"]])
                for group in optimizer.param_groups
            ]
            return _StepOrder(key, options, groups, drawn.case.tf32, torch.initial_seed())

        def step() -> None:
            _copy_back(optimizer, team.ask([order(rank) for rank in range(drawn.case.ranks)]))

        optimizer.step = step
        return optimizer

    return construct
