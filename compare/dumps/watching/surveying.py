"""A call that is finite but suspect: rerunning it to find the first module whose scale has left its usual range."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn

from ...errors import describe
from ..calls import Call
from ..origin import Cause, Phase, own_rank
from ..rerunning import loss_scale
from .findings import Finding
from .flags import Flags
from .following import ModelCall
from .locating import dump_of_model, probed
from .probe import Probe
from .ranges import Departure, Ranges, Sample, Scale, first_departure
from .sharded import Traffic
from .team import Team
from .together import whole_call

_NONE_LEFT = "No module's scale left its usual range, so look at the batch, its labels and the loss."
_NO_RANGES = "No earlier step was sampled, so no module has a usual range yet."


class _Claim(NamedTuple):
    """One rank's first departure. The least comes first."""

    when: tuple[bool, int, int, int]  # whether it is a gradient; then the calls, collectives and crossings before it
    nearness: float
    call_index: int
    departure: Departure


@dataclasses.dataclass
class Survey:
    """What a search for that module needs."""

    names: Mapping[nn.Module, str]
    ranges: Ranges
    usual_calls: Sequence[tuple[ModelCall, Call]]  # of the latest sampled steps, for what compiled code has hidden
    team: Team | None

    def finding(self, calls: Sequence[tuple[ModelCall, Call]], cause: Cause, notes: list[str]) -> tuple[Finding, bool]:
        """Give a dump of the whole model's call, and whether a module's scale has left its range.

        `calls` are those of one backward, from the last that was made to the first.
        """
        scale = loss_scale()
        calls = [(each, call.with_cotangents(call.cotangents, scale)) for each, call in reversed(calls)]
        own, note = self._first_claim(calls)
        claims = self.team.gathered(own) if self.team else {own_rank() or 0: own}
        ranked = sorted((claim, rank) for rank, claim in claims.items() if claim is not None)
        claim, rank = ranked[0] if ranked else (None, min(claims))
        model_call, call = calls[claim.call_index if claim else 0]
        phase: Phase = "backward" if claim and claim.departure.scale.key.what == "gradient" else "forward"
        notes = [str(claim.departure) if claim else note, *notes]
        if self.team:
            finding = whole_call(self.team, rank, model_call, call, phase, notes)
        else:
            finding = Finding(model_call.name, dump_of_model(model_call, call, phase, notes))
        entries = finding.entries | dataclasses.replace(finding.origin, cause=cause).entries()
        return Finding(claim.departure.scale.key.module if claim else finding.module, entries), claim is not None

    def _first_claim(self, calls: Sequence[tuple[ModelCall, Call]]) -> tuple[_Claim | None, str]:
        """Give this rank's claim, and what to say if no rank has one."""
        claims, note = [], _NO_RANGES
        for index, (model_call, call) in enumerate(calls):
            try:
                departures, unseen, traffic = self._departures(model_call, call)
            except Exception as error:  # It is the user's code that runs, and training must go on.
                return None, f"The call could not be repeated: {describe(error)}."
            if departures:
                note = _NONE_LEFT
            if first := first_departure(departures, unseen):
                is_gradient, position = first.scale.key.what == "gradient", first.scale.position
                when = (is_gradient, -index if is_gradient else index, traffic.time_of(position), position)
                claims.append(_Claim(when, -math.log(first.factor), index, first))
        return min(claims, default=None), note

    def _departures(self, model_call: ModelCall, call: Call) -> tuple[list[Departure], set[str], Traffic]:
        scales, traffic = self._scales(model_call, call)
        ranges, unseen = self.ranges, self.ranges.unseen_modules(scales)
        usual = [
            pair for pair in self.usual_calls if pair[0].name == model_call.name and pair[0].step < model_call.step
        ]
        if usual and (self.team.any(bool(unseen)) if self.team else unseen):
            ranges = ranges.completed(self._scales(*usual[0])[0], float(usual[0][0].batch_size))
        return ranges.departures(scales, model_call.step, float(model_call.batch_size)), unseen, traffic

    def _scales(self, model_call: ModelCall, call: Call) -> tuple[list[Scale], Traffic]:
        probe = Probe(self.names, with_norms=True)
        traffic = Traffic(probe)
        crossings, _ = probed(model_call, call, probe, traffic if self.team else None)
        sample = Sample(model_call.name, crossings, call.cotangents, self.names)
        return sample.scales(Flags(sample.scalars).values().tolist()), traffic
