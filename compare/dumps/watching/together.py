"""Blame in a sharded model. Every rank reruns its own batch in step with the others, and the earliest claim wins.

Each function here must be called by all ranks of the team, and takes the same branches on all.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from ...errors import describe
from ..calls import Call
from ..finiteness import is_finite
from ..origin import Phase
from ..rerunning import loss_scale
from .blame import CAME_IN_BAD, DID_NOT_REPEAT, USE_EVERY_MODULE
from .findings import Finding
from .following import ModelCall
from .locating import dump_of_model, dump_of_sharded_module, fault_in, probed
from .probe import Fault, Probe
from .sharded import Traffic, whole_state
from .team import Team


class _Claim(NamedTuple):
    """One rank's first fault."""

    when: tuple[int, int]  # how many collectives, and how many crossings, came before it
    fault: Fault


def blame_together(
    team: Team,
    calls: Sequence[tuple[ModelCall, Call]],
    phase: Phase,
    seen: Fault | None,
    is_bad_here: bool,
    names: Mapping[nn.Module, str],
    masking: Collection[str],
    may_be_old: bool,
) -> Finding | None:
    """As `blame`. `is_bad_here` tells whether this rank's own flags were bad."""
    scale = loss_scale() if phase == "backward" else 1
    notes = [DID_NOT_REPEAT]
    for model_call, scaled_call in calls:
        call = scaled_call.with_cotangents(scaled_call.cotangents, scale)
        try:
            claim = _claim_of(model_call, call, names, masking)
        except Exception as error:  # It is the user's code that runs, and training must go on.
            claim, notes = None, [f"The call could not be repeated: {describe(error)}."]
        if first := _first(team, claim):
            rank, fault, remarks = first
            if scale > 1 and not (fault.is_nan and fault.phase == "backward"):
                return None
            return _dump(team, rank, model_call, call, fault, names, remarks)
    if scale > 1:
        return None
    if first := _first(team, None if seen is None else _Claim((0, seen.position), seen)):
        rank, fault, remarks = first
        return _dump(team, rank, *calls[0], fault, names, [*notes, *remarks])
    if may_be_old:
        return None
    bad_ranks = [rank for rank, is_bad in team.gathered(is_bad_here).items() if is_bad]
    notes += [USE_EVERY_MODULE, *_also_on(bad_ranks[1:])]
    return whole_call(team, bad_ranks[0], *calls[0], phase, notes)


def _claim_of(
    model_call: ModelCall, call: Call, names: Mapping[nn.Module, str], masking: Collection[str]
) -> _Claim | None:
    """The other ranks make their backward, so this one does too, even from a bad cotangent."""
    probe = Probe(names)
    traffic = Traffic(probe)
    crossings, outputs = probed(model_call, call, probe, traffic)
    fault = fault_in(crossings, outputs, call, masking)
    if not is_finite(call.cotangents) and (fault is None or fault.phase == "backward"):
        end_of_forward = next((i for i, x in enumerate(crossings) if x.kind == "gradient"), len(crossings))
        fault = Fault(None, "backward", False, end_of_forward - 1)
    return None if fault is None else _Claim((traffic.time_of_trouble(fault.position), fault.position), fault)


def _first(team: Team, own: _Claim | None) -> tuple[int, Fault, list[str]] | None:
    """Give the rank with the earliest claim, its fault, and a note on the ranks that were as early."""
    claims = {rank: claim for rank, claim in team.gathered(own).items() if claim is not None}
    if not claims:
        return None
    earliest = min(claim.when for claim in claims.values())
    rank, *others = [rank for rank, claim in claims.items() if claim.when == earliest]
    return rank, claims[rank].fault, _also_on(others)


def _also_on(ranks: Sequence[int]) -> list[str]:
    if not ranks:
        return []
    if len(ranks) == 1:
        return [f"It shows as early on rank {ranks[0]}."]
    return [f"It shows as early on {len(ranks)} more ranks, from rank {ranks[0]} on."]


def _dump(
    team: Team,
    rank: int,
    model_call: ModelCall,
    call: Call,
    fault: Fault,
    names: Mapping[nn.Module, str],
    notes: list[str],
) -> Finding:
    """Have `rank` dump the module's call at the fault, while the others keep it company."""
    if fault.place is None:
        notes = [CAME_IN_BAD, *notes] if fault.phase == "backward" else notes
        return whole_call(team, rank, model_call, call, fault.phase, notes)
    module = next(module for module, name in names.items() if name == fault.place.module)
    try:
        entries = dump_of_sharded_module(model_call, call, module, fault.place, fault.phase, notes, team.rank == rank)
    except Exception:
        entries = {}
    if finding := _shared(team, rank, Finding(fault.place.module, entries) if entries else None):
        return finding
    notes = [f"It first showed in {fault.place.module or 'the model itself'}.", *notes]
    return whole_call(team, rank, model_call, call, fault.phase, notes)._replace(module=fault.place.module)


def whole_call(team: Team, rank: int, model_call: ModelCall, call: Call, phase: Phase, notes: list[str]) -> Finding:
    """Have `rank` dump its call of the whole model, with every rank's part of the parameters."""
    state = whole_state(model_call.module, team.rank == rank)
    own = Finding(model_call.name, dump_of_model(model_call, call, phase, notes, state))
    return _shared(team, rank, own) or own


def first_of(team: Team, own: Finding | None) -> Finding | None:
    """Give the finding of the first rank that has one."""
    ranks = [rank for rank, has_one in team.gathered(own is not None).items() if has_one]
    return _shared(team, ranks[0], own) if ranks else None


def _shared(team: Team, rank: int, own: Finding | None) -> Finding | None:
    """Give the finding of `rank`. The others get it without its tensors."""
    outline = None if own is None else Finding(own.module, own.origin.entries())
    outlines = team.gathered(outline if team.rank == rank else None)
    return own if team.rank == rank else outlines[rank]
