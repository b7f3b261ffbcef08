"""A dump need not say which layout or dtype its call had. If the plain reading makes no sense of it, another may."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...declare import BaseOp
from ...dumps.entries import is_dense
from ...dumps.op_dump import OpDump
from ...dumps.origin import Origin
from ...dumps.paths import Values
from ...errors import BadInput
from .recorded import check_shapes, recorded_results
from .trial import ReplayTrial


class Reading(NamedTuple):
    dump: OpDump
    remarks: list[str]  # a sentence for each way in which it is not the plain reading


@dataclass
class Reader:
    """Tries the ways in which one dump can be read as a call of one op."""

    values: Values
    op: BaseOp
    recognise: Callable[[Values], OpDump]
    device: str

    def best_reading(self) -> Reading:
        try:
            plain = self._in_best_dtype(self.values)
        except BadInput:
            if other := self._in_other_layout("its shapes fit", lambda dump: True):
                return other
            raise
        has_results = plain.dump.recorded or plain.dump.unnamed
        if not has_results or not self._unstated_flags() or self._outputs_are_right(plain.dump):
            return plain
        return self._in_other_layout("its recorded output is right", self._outputs_are_right) or plain

    # The layout

    def _unstated_flags(self) -> list[str]:
        """List the op's flags for a layout, such as `head_first`, that the dump does not mention."""
        stated = {path.rpartition(".")[2].lower() for path in self.values}
        return [flag for flag in self.op.replay.layouts if flag not in stated] if self.op.replay else []

    def _in_other_layout(self, why: str, makes_sense: Callable[[OpDump], bool]) -> Reading | None:
        for flag in self._unstated_flags():
            try:
                dump, remarks = self._in_best_dtype({**self.values, flag: True})
                if makes_sense(dump):
                    remark = f"The dump does not say {flag}=true, but only then {why}, so it was read that way."
                    return Reading(dump, [remark, *remarks])
            except BadInput:
                continue
        return None

    def _outputs_are_right(self, dump: OpDump) -> bool:
        """Tell whether the recorded outputs are right wherever they are finite. Unnamed ones count if none is named."""
        dump = dump._replace(cotangents={})
        trial = self._trial(dump)
        results = recorded_results(dump, trial)
        statuses = []
        for entry in [entry for entry in results if entry in dump.recorded] or results:
            label, got = next(iter(results[entry].items()))
            truth, got = trial.oracle.truths[label], got.to(self.device)
            if got.isfinite().any() and truth.isfinite().all():
                statuses.append(trial.oracle.judge(label, got.where(got.isfinite(), truth.to(got.dtype))).status)
        return "pass" in statuses and "fail" not in statuses

    # The dtype

    def _in_best_dtype(self, values: Values) -> Reading:
        """Read the dump in bf16 or fp16, if it seems to have been widened before it was saved, as for numpy.

        A narrower dtype brings a larger budget, so the evidence must be whole. The op's inputs keep their values, and
        each result that is wrong as saved fits the dtype that a 16-bit kernel would give it. An fp32 kernel that is
        slightly off, or that rounds its output, meets only one of the two.
        """
        saved = self.recognise(values)
        if Origin.of(values) or not (saved.recorded or saved.unnamed):  # `capture` and `watch` keep each dtype.
            return Reading(saved, [])
        for dtype in (torch.bfloat16, torch.float16):  # Values that fit both came from bf16, which has fewer digits.
            narrow = self._narrowed(values, saved, dtype)
            if narrow is None:
                continue
            wrong = self._wrong_entries(saved)
            if not wrong:
                break
            if self._are_rounded(narrow, wrong):
                remark = f"The dump's values fit {dtype}, though they were saved wider, so it was read as that."
                return Reading(narrow, [remark])
        return Reading(saved, [])

    def _narrowed(self, values: Values, saved: OpDump, dtype: torch.dtype) -> OpDump | None:
        """Give the dump with every tensor that fits in `dtype`, if the op then works in that on the same values."""
        narrowed = {path: x.to(dtype) for path, x in values.items() if _is_widened(x, dtype)}
        if not narrowed:
            return None
        try:
            narrow = self.recognise({**values, **narrowed})
        except BadInput:  # The op does not take this dtype.
            return None
        # An op may convert its other inputs to the dtype of its first, whether or not they fit.
        tensors = narrow.tensors
        if narrow.dtype == dtype and all(_same_values(x, tensors[path]) for path, x in saved.tensors.items()):
            return narrow
        return None

    def _wrong_entries(self, dump: OpDump) -> list[str]:
        trial = self._trial(dump)
        return [
            entry
            for entry, candidates in recorded_results(dump, trial).items()
            if all(trial.oracle.judge(label, x.to(self.device)).status == "fail" for label, x in candidates.items())
        ]

    def _are_rounded(self, dump: OpDump, entries: list[str]) -> bool:
        """Tell whether none of these recorded tensors is wider than the kernel would give it."""
        trial = self._trial(dump)
        return all(
            any(x.itemsize <= trial.oracle.slots[label].dtype.itemsize for label, x in candidates.items())
            for entry, candidates in recorded_results(dump, trial).items()
            if entry in entries
        )

    def _trial(self, dump: OpDump) -> ReplayTrial:
        trial = ReplayTrial(dump, "reading", self.device)
        check_shapes(dump, trial)
        return trial


def _is_widened(x: object, dtype: torch.dtype) -> bool:
    return is_dense(x) and x.dtype in (torch.float32, torch.float64) and _same_values(x, x.to(dtype))


def _same_values(x: Tensor, y: Tensor) -> bool:
    return x is y or torch.allclose(x, y.to(x.dtype), rtol=0, atol=0, equal_nan=True)
