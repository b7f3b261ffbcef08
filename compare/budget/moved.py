"""A kernel's errors on moved copies of a case.

The kernel runs on several copies of a case's inputs, each moved by a few ulps. Rounding falls anew each time and
averages out. An error of the maths stays, and so it shows even if it is smaller than one rounding.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..declare import Inputs
from ..declare.aliases import copied, overwrite
from ..declare.drawn import DrawnCall
from .bridge import to_torch
from .models import Problem, RoundingModel, Traced
from .oracle import Oracle
from .reference import Arrays

RunKernel = Callable[[Inputs, Mapping[str, Tensor]], Mapping[str, Tensor]]  # from inputs and cotangents, to results
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # Its multiples spread evenly, however few are taken.


class Moves(NamedTuple):
    """How far the inputs move. They only shrink, which keeps most of them valid: a probability stays below 1."""

    common: float  # All the values of a copy shrink by up to this share, so that a row's norm or maximum moves too.
    own: float  # Each value shrinks by up to this share more.


FOR_8_BITS, FOR_11_BITS = Moves(2**-2.5, 2**-4), Moves(2**-5.5, 2**-7)  # of a significand: bf16, and fp16 or tf32
FOR_4_BITS = Moves(2**-3, 2**-2)  # e4m3


def _may_move(x: Tensor) -> bool:
    """Whole numbers and powers of two are masks, counts and scales, which a kernel may rightly rely on."""
    if not x.is_floating_point() or x.element_size() == 1:
        return False
    values = x[x.isfinite() & (x != 0)].float()
    return not (torch.equal(values, values.round()) or bool((values.frexp().mantissa.abs() == 0.5).all()))


def _moved(x: Tensor, index: int, moves: Moves) -> Tensor:
    """The move is a function of each value's size. So zeros, ties, symmetry and aliases all stay as they are."""
    hashed = x.float().abs().view(torch.int32).long() + 0x9E3779B1 * (index + 1)
    for multiplier in (0x045D9F3B, 0x119DE1F3):
        hashed = ((hashed ^ hashed >> 16) & 0xFFFFFFFF) * multiplier & 0xFFFFFFFF
    common = 1 - moves.common * ((index + 1) * _GOLDEN_RATIO % 1)
    return (x.double() * common * (1 - moves.own * hashed / 2**32)).to(x.dtype)


class Errors(NamedTuple):
    """One result on several copies. Each is flattened, and divided by the norm of its own truth."""

    errors: Tensor  # [copies, elements]
    truths: Tensor

    def kept(self, is_kept: Tensor) -> "Errors":
        """Only some of the copies."""
        return Errors(self.errors[is_kept], self.truths[is_kept])

    @property
    def total(self) -> float:
        """The root mean square of the relative errors."""
        return float(self.errors.double().square().sum(1).mean().sqrt())

    @property
    def numbers(self) -> float:
        """How many elements hold most of the truth."""
        return float(1 / self.truths.double().pow(4).sum(1).mean())

    @property
    def along_the_truth(self) -> Tensor:
        """The multiple of the truth that is in each copy's error."""
        return (self.errors * self.truths).sum(1, dtype=torch.float64)

    def shared(self) -> Tensor:
        """Return the mean product of each copy's error with another copy's. Only what stays adds to that."""
        errors = self.errors.double()
        return (errors * (errors.sum(0) - errors)).sum(1) / (len(errors) - 1)

    def staying(self, standard_errors: float = 0) -> float:
        """The norm of the error that stays, or a bound on it that lies so many standard errors higher."""
        shared, count = self.shared(), len(self.errors)
        # This is the jackknife's standard error of a mean over pairs.
        standard_error = 2 * (count - 1) / (count - 2) * float(shared.std()) / math.sqrt(count)
        return math.sqrt(max(0, float(shared.mean()) + standard_errors * standard_error))


class _Copy(NamedTuple):
    problem: Problem
    results: Mapping[str, Tensor]
    truths: Mapping[str, Tensor]


class MovedCopies:
    """A kernel's results and the truth, on as many moved copies of a case as are asked for."""

    def __init__(self, drawn: DrawnCall, oracle: Oracle, run: RunKernel, moves: Moves = FOR_8_BITS) -> None:
        self._drawn, self._oracle, self._run, self._moves = drawn, oracle, run, moves
        self._paths = [path for path in oracle.problem.arrays if _may_move(drawn.call.tensors[path])]
        self._copies: list[_Copy] = []
        self._other_runs: dict[tuple[object, ...], Arrays] = {}

    @property
    def anything_moves(self) -> bool:
        return bool(self._paths)

    def _make_copy(self, index: int) -> _Copy:
        call, oracle = self._drawn.call, self._oracle
        tensors = copied(call.tensors)
        for path in self._paths:
            overwrite(tensors[path], _moved(call.tensors[path], index, self._moves))
        cotangents = {
            path: _moved(x, index, self._moves) if _may_move(x) else x.clone() for path, x in oracle.cotangents.items()
        }
        problem = oracle.problem_on(tensors, cotangents)  # It copies them, before the kernel can write to them.
        if problem is None:  # A truth of zeros makes the copy unusable.
            zeros = {label: torch.zeros_like(x) for label, x in oracle.truths.items()}
            return _Copy(oracle.problem, zeros, zeros)
        with oracle.tracing():
            truths = {label: to_torch(x) for label, x in oracle.models[0].on(problem).truth().items()}
        return _Copy(problem, self._run(call.with_tensors(tensors), cotangents), truths)

    def _first(self, count: int) -> list[_Copy]:
        while len(self._copies) < count:
            self._copies.append(self._make_copy(len(self._copies)))
        return self._copies[:count]

    def of_the_kernel(self, label: str, count: int) -> Errors:
        """The kernel's errors on the first copies."""
        return stacked(kernel_error(copy.results[label], copy.truths[label]) for copy in self._first(count))

    def _of_runs(self, label: str, count: int, name: object, run: Callable[[Problem], Arrays]) -> Errors:
        """The errors of another run of the reference. It gives all the results at once, so it is kept by `name`."""
        pairs = []
        for index, copy in enumerate(self._first(count)):
            if (name, index) not in self._other_runs:
                with self._oracle.tracing():
                    self._other_runs[name, index] = run(copy.problem)
            pairs.append((to_torch(self._other_runs[name, index][label]) - copy.truths[label], copy.truths[label]))
        return stacked(pairs)

    def of_the_model(self, model: RoundingModel, label: str, count: int) -> Errors:
        """The errors of a rounding model in which a value that barely moves keeps its rounding, as in a kernel."""
        return self._of_runs(label, count, (model.name, model.level), lambda problem: model.on(problem).steady())

    def of_narrow_constants(self, model: RoundingModel, label: str, count: int, scalars: bool, tables: bool) -> Errors:
        """The errors of holding the reference's scalar constants, or its tables of them, in the working dtype."""

        def run(problem: Problem) -> Arrays:
            return Traced(problem, model.level).with_narrow_constants(scalars, tables)

        return self._of_runs(label, count, ("constants", scalars, tables), run)


def kernel_error(got: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """The error against the truth as the result's dtype rounds that, and the truth itself.

    A result that barely moves keeps its last rounding, which would otherwise look like an error of the maths.
    """
    return got.to(truth.device).double() - truth.to(got.dtype).double(), truth


def stacked(errors_and_truths: Iterable[tuple[Tensor, Tensor]]) -> Errors:
    """Elements that are not finite on either side are left out."""
    errors, truths = [], []
    for error, truth in errors_and_truths:
        is_finite = error.isfinite() & truth.isfinite()
        error, truth = (torch.where(is_finite, x, 0).flatten() for x in (error, truth))
        errors.append((error / truth.norm()).nan_to_num(0, 0, 0).float())
        truths.append((truth / truth.norm()).nan_to_num(0, 0, 0).float())
    return Errors(torch.stack(errors), torch.stack(truths))
