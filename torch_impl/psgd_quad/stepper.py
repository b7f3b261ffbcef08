"""Stepping parameters that this process holds whole.

On a small model the host's time before the first launch is much of the step. So tensors that are laid out like those
of an earlier step skip the checks that those have passed, and take that step's schedule.
"""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arguments import span_bytes
from .active import Active, allows_tf32, balance, balances, fits, form_of, settings_of
from .options import check_types
from .schedule import Launchers, Schedule, Words, addresses_of, records
from .state import ParameterState, factor_names, tensor_names
from .table import POSITION

States = Mapping[Tensor, ParameterState]
Entries = Callable[[ParameterState], tuple[Tensor, ...]]
PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_MOST_KEPT = 8
# It compares the type, dtype, device, shape and strides of many tensors in one call, and holds none of them.
_Layouts = torch._C._dynamo.guards.TensorGuards


class _Checked(NamedTuple):
    """Layouts that have passed the checks."""

    layouts: _Layouts
    entries: list[Entries]
    spans: Words  # in bytes
    schedule: Schedule


def _tensors(active: Sequence[Active], states: Sequence[ParameterState], entries: Sequence[Entries]) -> list[Tensor]:
    """Return each parameter's tensors in turn."""
    tensors: list[Tensor] = []
    for (_, p, grad, _), state, entries_of in zip(active, states, entries, strict=True):
        tensors += (p, grad, *entries_of(state))
    return tensors


def _key(active: Sequence[Active]) -> Hashable:
    """Return all that a schedule depends on beside the layouts."""
    options = {}
    for group in {id(x.group): x.group for x in active}.values():
        check_types(group)
        flags = fits(group), bool(group["update_preconditioner_first"]), bool(group["whiten_grad"])
        options[id(group)] = *flags, group.get("preconditioner_dtype")
    return allows_tf32(), *[options[id(x.group)] for x in active]


def _records(active: Sequence[Active], states: Sequence[ParameterState]) -> Words:
    rows: dict[tuple[int, int], int] = {}  # Most parameters differ in their position alone.
    chosen = [rows.setdefault((id(x.group), state["step"]), len(rows)) for x, state in zip(active, states, strict=True)]
    groups = {id(x.group): x.group for x in active}
    found = records([settings_of(0, step, groups[group]) for group, step in rows])[chosen]
    found[:, POSITION.value] = [x.position for x in active]
    return found


def _lie_apart(addresses: Words, spans: Words) -> bool:
    order = addresses.argsort()
    starts = addresses[order]
    return bool(starts[0] and (starts[:-1] + spans[order[:-1]] <= starts[1:]).all())


class Stepper:
    def __init__(self) -> None:
        self.launchers = Launchers()
        self._checked: dict[Hashable, _Checked] = {}

    def step(self, active: Sequence[Active], states: States) -> None:
        """Step parameters that have passed every check, and whose state is in place."""
        own = [states[x.p] for x in active]
        entries: list[Entries] = [operator.itemgetter(*tensor_names(x.p)) for x in active]
        tensors = _tensors(active, own, entries)
        schedule = Schedule([form_of(*each) for each in zip(active, own, strict=True)], tensors, self.launchers)
        if len(self._checked) >= _MOST_KEPT:
            self._checked.clear()
        layouts = _Layouts(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._checked[_key(active)] = _Checked(layouts, entries, np.array(list(map(span_bytes, tensors))), schedule)
        self._run(schedule, active, own, tensors, addresses_of(tensors))

    def step_as_before(self, active: Sequence[Active], states: States) -> bool:
        """Step if no check could say anything new, and return whether that was so."""
        checked = self._checked.get(_key(active))
        if checked is None:
            return False
        own = [states.get(x.p, {}) for x in active]
        try:
            steps, tensors = [state["step"] for state in own], _tensors(active, own, checked.entries)
        except KeyError:
            return False
        if set(map(type, steps)) != {int} or min(steps) < 1 or not checked.layouts.check(*tensors):
            return False
        addresses = addresses_of(tensors)
        if not _lie_apart(addresses, checked.spans):
            return False
        self._run(checked.schedule, active, own, tensors, addresses)
        return True

    @staticmethod
    def _run(
        schedule: Schedule,
        active: Sequence[Active],
        states: Sequence[ParameterState],
        tensors: Sequence[Tensor],
        addresses: Words,
    ) -> None:
        schedule.run(tensors, addresses, _records(active, states))
        torch.autograd.graph.increment_version([x for i, x in enumerate(tensors) if i not in schedule.gradients])
        for x, state in zip(active, states, strict=True):
            if balances(x):
                balance([state[name] for name in factor_names(x.p, "Q")])
