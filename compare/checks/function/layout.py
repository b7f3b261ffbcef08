"""The same values under other strides must give the same result. A kernel may refuse them, but not misread them."""

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from ...declare.aliases import laid_out
from ...declare.slots import gradient_label
from ...harness.caller import Run
from ...harness.failure import KernelFailure
from ...harness.poison import between_bands
from ...row import Kind, Row
from .trial import FunctionTrial

LayOut = Callable[[Tensor], Tensor]
_ALIGNED_ELEMENTS = 16


def _sliced(x: Tensor) -> Tensor:
    """A copy that is a slice of a tensor whose last axis is wider. Its rows have gaps and lose their alignment."""
    if not x.ndim:
        return x
    return x.new_zeros((*x.shape[:-1], x.shape[-1] + 3))[..., 1:-2].copy_(x)


def _transposed(x: Tensor) -> Tensor:
    """A copy whose axes lie in reverse order in memory, with every second element unused."""
    if not x.ndim:
        return x
    return x.new_zeros((*x.shape[::-1], 2))[..., 0].permute(*range(x.ndim - 1, -1, -1)).copy_(x)


def _padded(x: Tensor) -> Tensor:
    """A copy whose rows have gaps, and each start at an aligned address."""
    if not x.ndim:
        return x
    width = (x.shape[-1] // _ALIGNED_ELEMENTS + 1) * _ALIGNED_ELEMENTS
    return x.new_zeros((*x.shape[:-1], width))[..., : x.shape[-1]].copy_(x)


def _permuted(x: Tensor) -> Tensor:
    """A copy with no gaps, in which two axes have changed places. The last one stays if there are three or more."""
    if x.ndim < 2:
        return x
    axes = (-3, -2) if x.ndim > 2 else (0, 1)
    return x.transpose(*axes).contiguous().transpose(*axes)


_LAYOUTS: dict[str, LayOut] = {"sliced": _sliced, "transposed": _transposed}
# These get past a guard that tests only the alignment, the last stride, or that there are no gaps.
_MILDER_LAYOUTS: dict[str, LayOut] = {"padded": _padded, "permuted": _permuted}


def _is_refusal(trial: FunctionTrial, failure: KernelFailure) -> bool:
    return failure.is_loud(trial.device) and failure.kind is not Kind.UNAVAILABLE and not trial.op.own_kernel


def _refusal_row(trial: FunctionTrial, layout_name: str, names: Collection[str], failure: KernelFailure) -> Row:
    reason = f"the kernel refuses other strides for {', '.join(names)}, and so misleads nobody: {failure.first_line}"
    return trial.row("layout", layout_name, "pass", kind=Kind.DECLINED, reason=reason)


class _OneLayout:
    """Calls in which some of a case's inputs and cotangents have one other layout."""

    def __init__(self, trial: FunctionTrial, name: str, lay_out: LayOut) -> None:
        self._trial, self._name = trial, name
        kept = trial.call.paths_under((*trial.op.static, *trial.op.fixed_strides))
        self._inputs = laid_out({path: x for path, x in trial.call.tensors.items() if path not in kept}, lay_out)
        self._cotangents = laid_out(trial.oracle.cotangents, lay_out)
        self._labels = [*self._inputs, *map(gradient_label, self._cotangents)]
        self._rows: list[Row] = []
        self.refusal: KernelFailure | None = None

    def _run(self, labels: Collection[str]) -> Run:
        trial = self._trial
        inputs = trial.call.tensors | {path: x for path, x in self._inputs.items() if path in labels}
        cotangents = trial.oracle.cotangents | {
            path: x for path, x in self._cotangents.items() if gradient_label(path) in labels
        }
        return trial.run(trial.call.with_tensors(between_bands(inputs)), between_bands(cotangents))

    def _is_refused(self, labels: Collection[str]) -> bool:
        """Call the kernel with these tensors in the layout, and judge all that it gives."""
        trial, failure = self._trial, None
        try:
            run = self._run(labels)
        except KernelFailure as error:
            failure = error
        else:
            if not trial.first.backward_failure:
                failure = run.backward_failure
            what = "inputs and cotangents" if labels == self._labels else ", ".join(labels)
            failed = f"with {self._name} {what}"
            given = Run(run.results, {})
            self._rows.append(trial.row_of_another_way("layout", given, lambda: self._run(labels), failed, self._name))
        if failure and _is_refusal(trial, failure):
            self.refusal = self.refusal or failure
            return True
        if failure:
            self._rows.append(trial.failure_row("layout", failure, self._name))
        return False

    def _first_failure(self) -> Row | None:
        return next((row for row in self._rows if row.status == "fail"), None)

    def row(self) -> Row:
        """A refusal of one tensor must not hide a misreading of another, so each is then tried without the rest."""
        if not self._is_refused(self._labels):
            return self._first_failure() or self._rows[-1]
        refused = []
        for label in self._labels:
            if not self._first_failure() and self._is_refused([label]):
                refused.append(label)
        for label in refused:  # A guard may ask only that two tensors have the same strides.
            others = [other for other in self._labels if other != label]
            if len(others) > 1 and not self._first_failure():
                self._is_refused(others)
        assert self.refusal is not None
        return self._first_failure() or _refusal_row(self._trial, self._name, refused or self._labels, self.refusal)


def layout(trial: FunctionTrial) -> Iterator[Row]:
    was_refused = False
    for name, lay_out in _LAYOUTS.items():
        calls = _OneLayout(trial, name, lay_out)
        yield calls.row()
        was_refused |= calls.refusal is not None
    if was_refused:
        for name, lay_out in _MILDER_LAYOUTS.items():
            if not trial.failed:
                yield _OneLayout(trial, name, lay_out).row()


def _takes(trial: FunctionTrial, dense: dict[str, Tensor], backward: bool) -> bool:
    """Whether the kernel takes the case's inputs once these are dense. Only a refusal counts against that."""
    try:
        inputs = trial.call.with_tensors(between_bands(trial.call.tensors | dense))
        failure = trial.run(inputs, backward=backward).backward_failure
    except KernelFailure as error:
        failure = error
    return failure is None or not _is_refusal(trial, failure)


def make_dense_if_refused(trial: FunctionTrial, failure: KernelFailure, backward: bool) -> Row | None:
    """If the first call raised only because some of the case's own inputs are strided, make those dense.

    The others keep their strides, so that a misreading of them still shows. Returns a row that says so.
    """
    strided = {path: x for path, x in trial.call.tensors.items() if not x.is_contiguous()}
    if not strided or not _is_refusal(trial, failure) or trial.case.window:
        return None
    dense = {path: x.clone(memory_format=torch.contiguous_format) for path, x in strided.items()}
    if not _takes(trial, dense, backward):
        return None
    for path in strided:
        fewer = {other: x for other, x in dense.items() if other != path}
        if _takes(trial, fewer, backward):
            dense = fewer
    if not dense:  # The strides were not the cause.
        return None
    trial.replace_tensors(dense)
    return _refusal_row(trial, "as drawn", dense, failure)
