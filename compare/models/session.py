"""One run of `verify_model`."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from ..dumps.finiteness import is_finite
from ..errors import describe, is_out_of_room
from ..harness.poison import same_bits
from ..report.progress import Progress
from .between_parts import cut_gradients, may_cancel, unpaired_results
from .calls import Batch, ModuleCall, Observed
from .findings import Cut, Finding, Judged, Setting
from .growth import Growth, measure_growth
from .judging import judge_part, make_room
from .parts import Followed, Part, Side
from .sharing import Sharing
from .weight_faults import weights_that_differ
from .weights import Weight, pair_weights


def _boundaries(part: Part) -> tuple[ModuleCall, ...]:
    return tuple(part.members)


class Session:
    """It judges a run of the model that has been observed.

    Attributes:
        weights: The reference's, by its names.
    """

    def __init__(
        self,
        model: Side,
        reference: Side,
        batch: Batch,
        observed: Observed,
        rename: Callable[[str], str],
        *,
        device: torch.device,
        backward: bool,
        tokens: Tensor | None,
        tf32: bool | None,
        seed: int,
        is_decoded: bool,
        progress: Progress,
    ) -> None:
        self._model, self._reference, self._batch, self._observed = model, reference, batch, observed
        self._rename, self._device, self._backward, self._tf32 = rename, device, backward, tf32
        self._is_decoded, self._progress = is_decoded, progress
        self.weights = pair_weights(model.state(), reference.state(), rename, device)
        ends_finite = all(is_finite(seen.value) for seen in observed.root.made.tensors.values())
        self.setting = Setting(model.kind, device.type, seed, tokens, ends_finite, self._allows_tf32)
        self._judged: dict[tuple[ModuleCall, ...], Judged] = {}

    def _allows_tf32(self, part: Part) -> bool:
        if self._tf32 is not None:
            return self._tf32
        return self._device.type == "cuda" and self._model.takes_tf32(part.has_convolutions)

    def _follow(
        self, side: Side, weights: Mapping[str, Weight], rename: Callable[[str], str], apart: Collection[str]
    ) -> tuple[Followed, frozenset[str]]:
        """Run a side until no further module turns out to differ in form. Return that run, and those modules."""
        apart = frozenset(apart)
        while True:
            self._progress.still("running the reference on each module's inputs")
            sharing = Sharing(self._observed.root, rename, apart)
            backward = self._backward and side is self._reference
            try:
                followed = side.follow(self._batch, weights, sharing, backward, self._device)
            except Exception as error:  # It may have raised on a tensor in the model's form.
                if is_out_of_room(error) or not (sharing.refused - apart or sharing.refuse_the_latest()):
                    raise
            if not sharing.refused - apart:
                return followed, apart
            apart |= sharing.refused

    def _own_parts(self, cut: Followed) -> dict[tuple[ModuleCall, ...], Part]:
        """Cut the model's own code at the same boundaries."""
        if self._is_decoded:
            return {}
        if self._model is self._reference:
            return {_boundaries(part): part for part in cut.parts}
        state = self._model.state()
        apart = {member.name for part in cut.parts for member in part.members[1:]}
        try:
            followed, _ = self._follow(self._model, pair_weights(state, state, str, self._device), str, apart)
        except Exception as error:  # The model has run once already, so this is the recording's doing.
            if is_out_of_room(error):
                raise
            return {}
        make_room()
        return {_boundaries(part): part for part in followed.parts}

    def _cut(self, apart: Collection[str]) -> Cut:
        followed, apart = self._follow(self._reference, self.weights, self._rename, apart)
        make_room()
        own_parts = functools.cache(lambda: self._own_parts(followed))
        fresh = [part for part in followed.parts if _boundaries(part) not in self._judged]
        self._progress.expect(len(fresh))
        for part in fresh:
            self._progress.still(part.call.name or part.call.kind)
            self._judged[_boundaries(part)] = judge_part(part, self.setting, lambda x: own_parts().get(_boundaries(x)))
            if self._model is not self._reference:
                self._excuse_the_references_own(part, self._judged[_boundaries(part)])
            self._progress.count()
        return Cut(followed, apart, {part: self._judged[_boundaries(part)] for part in followed.parts})

    def _excuse_the_references_own(self, part: Part, judged: Judged) -> None:
        """A fault of torch's own that both models have is no difference between them, and must not hide one."""
        failed = [x for x in judged.failures if x.row.check == "gradients" and x.port and x.port.weight]
        theirs = self._reference.own_gradients(self._rename(part.call.name), part.call, self.weights) if failed else {}
        ours = part.weight_gradients()
        for finding in failed:
            weight = finding.port.weight if finding.port else None
            if weight in theirs and weight.source and ours.keys() >= set(weight.source.names):
                if same_bits(weight.source.take(ours).cpu(), theirs[weight].cpu()):
                    row = dataclasses.replace(finding.row, status="info")
                    judged.findings[judged.findings.index(finding)] = finding._replace(row=row)

    def judge(self) -> Cut:
        """Judge every part. Two models may divide one computation differently between a module and its parent."""
        cut = self._cut(())
        for part in cut.parts:
            if suspects := may_cancel(cut, part, self.weights.values()):
                joined = self._cut(cut.apart | suspects)
                names = {part.call.name, *suspects}
                theirs = [judged for each, judged in joined.judged.items() if names & {x.name for x in each.members}]
                if all(finding.row.status in ("pass", "info") for judged in theirs for finding in judged.findings):
                    cut = joined
        return cut

    def growth(self, cut: Cut) -> Growth | str:
        """Return the error from end to end, or why it cannot be had."""
        if any(part.is_random for part in cut.parts):
            return "the model draws random numbers"
        if any(part.lost for part in cut.parts):
            return "some of the reference cannot be run in fp64"
        own = {name: x.own if x.fault or x.is_narrowed else x.value for name, x in self.weights.items()}
        tensors = {name: x.to(self._device) for name, x in own.items()}

        def run(at_boundary: Callable[..., Tensor]) -> int:
            self._progress.still("running the reference from end to end")
            sharing = Sharing(self._observed.root, self._rename, cut.apart)
            return self._reference.run_in_fp64(self._batch, tensors, sharing, cut.followed.rankings or (), at_boundary)

        spreads = {seen: x for judged in cut.judged.values() for seen, x in judged.spreads.items()}
        root, as_compiled, _ = self._observed
        try:
            return measure_growth(
                root, cut.followed.shown, as_compiled, run, spreads, self.setting.tokens, self.setting.seed
            )
        except Exception as error:
            if is_out_of_room(error):
                raise
            return f"the reference does not run in fp64 as a whole ({describe(error).splitlines()[0]})"

    def findings(self, cut: Cut) -> list[Finding]:
        """Return every finding in the order of execution."""
        of_parts = [finding for judged in cut.judged.values() for finding in judged.findings]
        found = [
            *weights_that_differ(self.weights.values(), cut, self.setting),
            *of_parts,
            *cut_gradients(cut, self.setting),
            *unpaired_results(self._observed.root, cut, self.setting),
        ]
        return sorted(found, key=lambda finding: finding.order)
