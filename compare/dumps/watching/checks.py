"""The check of one forward, backward or step: what the device measures for it, and what that shows once it arrives."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..calls import Call
from ..finiteness import extremes, floats_in
from ..origin import Phase
from .flags import Flags, largest_magnitude, readable_groups, squared_norm, stacked
from .following import Backward, ModelCall
from .jumps import Reading
from .probe import Crossing, Fault, first_fault, scalars_of, with_minus_infinity
from .ranges import Sample, Scale
from .steps import Step
from .team import Team


class Check:
    """Its `flags` are this rank's own. In a team, the ranks add up their figures and whether their flags are bad."""

    phase: Phase

    def __init__(self, step_number: int) -> None:
        self.step_number = step_number
        self.cotangents: Mapping[ModelCall, dict[int, Tensor]] = {}  # for each of its calls
        self._crossings: list[Crossing] = []
        self._samples: list[tuple[Sample, Flags]] = []
        self._figures: Flags | None = None  # in a team, their means
        self._alarms: Flags | None = None  # how many ranks of the team have bad flags

    def _send(self, scalars: Sequence[Tensor], figures: Sequence[Tensor], team: Team | None) -> None:
        own = stacked(scalars)
        if team is not None:
            totals = team.summed(stacked([(own < math.inf).all().logical_not().float(), *figures]).double())
            self._figures = Flags(totals[1:] / len(team.ranks)) if figures else None
            self._alarms = Flags(totals[:1])
        elif figures:
            self._figures = Flags(figures)
        self.flags = Flags(own)  # It is the last, so a wait for it is a wait for all.

    def _take_crossings(self, model_call: ModelCall, parameters: Mapping[nn.Module, str]) -> None:
        crossings = model_call.probe.take_crossings() if model_call.probe else []
        if model_call.is_flagged:
            self._crossings += crossings
        if model_call.is_sampled:
            sample = Sample(model_call.name, crossings, self.cotangents[model_call], parameters)
            self._samples.append((sample, Flags([*sample.scalars, model_call.batch_size])))

    def is_ready(self) -> bool:
        return self.flags.is_ready() and (self._alarms is None or self._alarms.is_ready())

    def calls(self) -> list[tuple[ModelCall, Call]]:
        return with_their_cotangents(self.cotangents)

    def seen(self, masking: Collection[str]) -> Fault | None:
        """Give the fault that the flags on every module show."""
        if not self._crossings:
            return None
        return first_fault(self._crossings, self.flags.values()[: 2 * len(self._crossings)], masking)

    def is_bad_here(self, masking: Collection[str]) -> bool:
        return not (self.flags.values() < math.inf).all() or self.seen(masking) is not None

    def is_bad(self, masking: Collection[str]) -> bool:
        """Tell whether a value is not finite. All ranks of a team get the same answer."""
        return self.is_bad_here(masking) if self._alarms is None else bool(self._alarms.values()[0])

    def reading(self) -> Reading | None:
        return None

    def samples(self) -> list[tuple[list[Scale], float]]:
        """Give the scales and the batch's size of each call that was sampled."""
        arrived = [(sample, flags.values().tolist()) for sample, flags in self._samples]
        return [(sample.scales(values[:-1]), values[-1]) for sample, values in arrived]


def with_their_cotangents(cotangents: Mapping[ModelCall, dict[int, Tensor]]) -> list[tuple[ModelCall, Call]]:
    return [(each, dataclasses.replace(each.call, cotangents=own)) for each, own in cotangents.items()]


class ForwardCheck(Check):
    phase: Phase = "forward"

    def __init__(
        self, model_call: ModelCall, outputs: list[Tensor | None], team: Team | None, excuses_no_labels: bool
    ) -> None:
        """With `excuses_no_labels`, a single number may be NaN if every label of the batch is ignored."""
        super().__init__(model_call.step)
        self.model_call, self.cotangents = model_call, {model_call: {}}
        self._take_crossings(model_call, {})
        floats = floats_in(outputs)
        # An output may hold -inf as a mask, but not if it is a single number such as a loss.
        peaks = [extremes(x)[1] if x.numel() > 1 else x.detach().abs().reshape(()) for x in floats]
        scalars = [*scalars_of(self._crossings), *peaks]
        if excuses_no_labels:
            sizes = [*(x.size for x in self._crossings for _ in x.extremes), *(x.numel() for x in floats)]
            no_labels = model_call.batch_size == 0
            for index, x in enumerate(scalars):
                if sizes[index] == 1:
                    scalars[index] = x.masked_fill(no_labels.to(x.device, non_blocking=x.is_cuda), 0)
        self._send(scalars, (), team)

    def masking_modules(self) -> set[str]:
        """Name the modules that made -inf."""
        flags = self.flags.values()[: 2 * len(self._crossings)]
        return {x.maker.module for x in with_minus_infinity(self._crossings, flags) if x.maker}


class BackwardCheck(Check):
    phase: Phase = "backward"

    def __init__(
        self,
        backward: Backward,
        step_number: int,
        names: Mapping[nn.Module, str],
        deferred: Sequence[Tensor | None],
        team: Team | None,
        jumps: bool,
    ) -> None:
        """`deferred` has the gradients that are not yet in the parameters."""
        super().__init__(step_number)
        self.cotangents = backward.cotangents
        for index, model_call in enumerate(backward.cotangents):
            self._take_crossings(model_call, {} if index else names)
        parameters = [p for module in names for p in module._parameters.values() if p is not None]
        gradients = readable_groups([*(p.grad for p in parameters), *deferred])
        self._trained = sum(p.requires_grad for p in parameters)
        figures = []
        if jumps:
            last, cotangents = next(iter(backward.cotangents.items()))
            losses = [x for position, x in last.single_numbers.items() if position in cotangents]
            figures = [losses[0] if losses else torch.tensor(math.nan), squared_norm(gradients), last.batch_size]
        self._ranks = len(team.ranks) if team else 1
        self._send([*scalars_of(self._crossings), largest_magnitude(gradients)], figures, team)

    def reading(self) -> Reading | None:
        if self._figures is None:
            return None
        loss, squares, batch_size = self._figures.values().tolist()
        figures = {"loss": loss, "gradient norm": math.sqrt(squares * self._ranks)}
        return Reading(self.step_number, figures, batch_size, self._trained)


class StepCheck(Check):
    phase: Phase = "step"

    def __init__(self, step: Step, team: Team | None) -> None:
        super().__init__(step.number)
        self.step = step
        self._send([largest_magnitude(readable_groups(step.parameters))], (), team)
