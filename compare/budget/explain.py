"""What would explain a result that is over its budget: coarser rounding of some kind, or else other maths.

An engineer who reads that rounding explains a failure will loosen the gate. So a rounding is named only if the error
has its size, and also falls anew when the inputs move.
"""

import enum
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..declare.drawn import DrawnCall
from .bridge import to_torch
from .models import RoundingModel, Traced
from .moved import FOR_4_BITS, FOR_8_BITS, FOR_11_BITS, Errors, MovedCopies, Moves, RunKernel, kernel_error, stacked
from .noise import half_ulp_of
from .oracle import Oracle
from .traced.program import Program
from .traced.rounding import Level
from .verdict import Verdict

_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_FEWEST_FOR_A_FACTOR = 32  # Any few numbers are nearly a multiple of any others.
_COPIES, _MOST_ELEMENTS = 4, 2**24
# Shares of the squared error that stays: at most that of a rounding, and at least that of the maths
_OF_ROUNDING, _OF_MATHS = 0.35, 0.6
_OF_TRUNCATION = 0.95  # Tensor cores truncate to tf32. The mean of that error stays, and about a sixth falls anew.
_OF_FP8 = (0.004, 0.5)  # Only a relative error between these can come from operands in fp8.
_ALIKE, _ALL_BUT_EQUAL = 0.25, 0.95  # as correlations
_DECLARE_IT = 'The kernel is not seen to round so. If it does on purpose, declare precision="eager"'


class _Behaviour(enum.Enum):
    FALLS_ANEW = enum.auto()
    STAYS = enum.auto()
    UNCLEAR = enum.auto()


def _forbids_tf32(level: Level, program: Program) -> bool:
    return level.working is torch.float32 and not level.tf32 and program.has_products


def _coarser(level: Level, program: Program, relative_error: float) -> Iterator[tuple[Level, str]]:
    """Ways to round more than the level allows, the mildest first."""
    narrow = [level.working] if level.working in _NAMES else list(_NAMES)
    if _forbids_tf32(level, program):
        yield level._replace(tf32=True), "tf32 were allowed"
    if level.working in _NAMES and not level.eager:
        yield level._replace(eager=True), f"every step rounded to {_NAMES[level.working]}, as eager code does"
    for dtype in narrow:
        every = f"every step rounded to {_NAMES[dtype]}, wider inputs and constants too"
        yield level._replace(working=dtype, everything=True), every
    for dtype in narrow:
        yield level._replace(working=dtype, narrow_sums=True), f"the sums were kept in {_NAMES[dtype]}"
    if program.has_matmuls and not level.fp8_operands and _OF_FP8[0] < relative_error < _OF_FP8[1]:
        yield level._replace(fp8_operands=True), "the operands of its matmuls were rounded to fp8"


def _with_fp8_sums(level: Level) -> Iterator[tuple[Level, str]]:
    """Ways to sum products of fp8 that the level does not allow, the mildest first."""
    if not level.tensor_cores:
        yield level._replace(tensor_cores=True), "it had run on a GPU, whose tensor cores cut off sums of fp8 products"
    fast = "its sums of fp8 products were never promoted to fp32, as in fast accumulation"
    yield level._replace(fast_accum=True), f'{fast}. If that is meant, declare precision="fast_accum"'


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a.double() * b.double()).nan_to_num(0, 0, 0).sum()


def _correlation(a: Tensor, b: Tensor) -> float:
    return float(_dot(a, b) / (_dot(a, a) * _dot(b, b)).sqrt())


def _looks_truncated(error: Tensor, truth: Tensor, factor: float) -> bool:
    """Operands that are cut to tf32 shrink a product by less than two of their ulps, and scatter it too."""
    return 1 - 2**-9 < factor < 1 and _correlation(error, truth) ** 2 < _OF_TRUNCATION


def _errs_alike(oracle: Oracle, label: str, got: Tensor, model: Traced) -> bool:
    """Inputs in fp8 cannot move by a little. But a sum that is cut off errs by its terms' signs, in any kernel."""
    own, truth = kernel_error(got, oracle.truths[label])
    with oracle.tracing():
        modelled = torch.stack([to_torch(run[label]) for run in model.noisy(_COPIES)]).mean(0) - truth
    # A wrong scale must not count, unless the terms have one sign and the model's error is just such a scale.
    if abs(_correlation(modelled, truth)) < _ALL_BUT_EQUAL:
        own, modelled = (x - truth * _dot(x, truth) / _dot(truth, truth) for x in (own, modelled))
    return _correlation(own, modelled) > _ALIKE and bool(9 * _dot(own, own) > _dot(modelled, modelled))


def _fp8_sums_that_fit(oracle: Oracle, label: str, got: Tensor, failed: RoundingModel) -> Iterator[tuple[Traced, str]]:
    """The ways to sum products of fp8 that allow a result which `failed` does not."""
    if not isinstance(failed, Traced) or failed.level.fast_accum:
        return
    with oracle.tracing():
        if not (failed.program.has_matmuls and failed.program.has_fp8):
            return
    for level, what in _with_fp8_sums(failed.level):
        model = Traced(oracle.problem, level)
        if oracle.judge_at(model, label, got).status == "pass":
            yield model, what


def by_fp8_sums(oracle: Oracle, label: str, got: Tensor, failed: RoundingModel) -> str | None:
    """A sentence on a result that `failed` does not allow, if what tensor cores lose of sums in fp8 explains it."""
    return _by_the_first_alike(oracle, label, got, _fp8_sums_that_fit(oracle, label, got, failed))


def _by_the_first_alike(oracle: Oracle, label: str, got: Tensor, ways: Iterable[tuple[Traced, str]]) -> str | None:
    for model, what in ways:
        if _errs_alike(oracle, label, got, model):
            return f"it would be within the budget if {what}"
    return None


def _fits(verdict: Verdict, level: Level) -> bool:
    """A wide budget also holds errors that its rounding does not explain, such as far smaller ones."""
    if verdict.status != "pass":
        return False
    a_rounding = half_ulp_of(level.working, level.tf32) / 8
    return verdict.figures["budget_used"] >= 0.1 or (verdict.figures["relative_error"] or 0) >= a_rounding


def _share_that_stays(errors: Errors) -> float:
    return (errors.staying() / errors.total) ** 2 if errors.total else 0


class Explainer:
    """It explains the failures of one kernel on one case. `run` calls that kernel on other inputs."""

    def __init__(self, drawn: DrawnCall, oracle: Oracle, run: RunKernel) -> None:
        self._drawn, self._oracle, self._run = drawn, oracle, run
        self._copies: dict[Moves, MovedCopies] = {}

    def __call__(self, label: str, got: Tensor, failed: RoundingModel) -> str:
        """A sentence on the result `got`, which is over the budget of the model `failed`."""
        oracle, truth = self._oracle, self._oracle.truths[label]
        got, failed = got.to(truth.device), failed.on(oracle.problem)
        fp8_sums = list(_fp8_sums_that_fit(oracle, label, got, failed))
        if sentence := _by_the_first_alike(oracle, label, got, fp8_sums):
            return sentence
        factor = float(_dot(got, truth) / _dot(truth, truth))
        error = got.double() - truth
        if got.numel() >= _FEWEST_FOR_A_FACTOR and abs(factor) > 0.01:
            if oracle.judge_at(failed, label, got.double() / factor).status == "pass":
                scaled = f"the result is about {1 + float(f'{factor - 1:.2g}'):.9g} times the truth"
                if _looks_truncated(error, truth, factor) and _forbids_tf32(failed.level, self._program(failed)):
                    return f"its cause cannot be told: {scaled}, as with a wrong scale or with operands cut to tf32"
                return f"the maths differs: {scaled}"
        program = self._program(failed)
        conclusion = "no rounding explains it, so the maths differs"
        if fp8_sums:
            conclusion = "its cause cannot be told: the maths may differ, though sums of fp8 can lose as much"
        for level, what in _coarser(failed.level, program, float((_dot(error, error) / _dot(truth, truth)).sqrt())):
            model = Traced(oracle.problem, level)
            if not _fits(oracle.judge_at(model, label, got), level):
                continue
            behaviour = self._behaviour(label, got, failed, model)
            if behaviour is _Behaviour.FALLS_ANEW:
                sentence = f"it would be within the budget if {what}"
                if level.fp8_operands and not failed.level.fp8_operands:
                    return f'{sentence}. If that is meant, declare precision="fp8"'
                could_have_earned_it = failed.name in ("fused", "chunked") and not self._drawn.case.precision
                return f"{sentence}. {_DECLARE_IT}" if level.eager and could_have_earned_it else sentence
            if behaviour is _Behaviour.UNCLEAR:
                return f"its cause cannot be told: the maths may differ, though the error is as large as if {what}"
            conclusion = "the error stays when the inputs move, so the maths differs"
        return conclusion

    def _program(self, failed: RoundingModel) -> Program:
        with self._oracle.tracing():
            return Traced(self._oracle.problem, failed.level).program

    def _behaviour(self, label: str, got: Tensor, failed: RoundingModel, candidate: Traced) -> _Behaviour:
        """What the error does when the inputs move by a few ulps of the candidate's dtype, where it is too large."""
        oracle = self._oracle
        if self._drawn.case.window or sum(x.numel() for x in oracle.truths.values()) > _MOST_ELEMENTS:
            return _Behaviour.UNCLEAR
        moves = FOR_8_BITS if candidate.level.working is torch.bfloat16 else FOR_11_BITS
        if candidate.level.fp8_operands:
            moves = FOR_4_BITS
        if moves not in self._copies:
            self._copies[moves] = MovedCopies(self._drawn, oracle, self._run, moves)
        copies, is_bad = self._copies[moves], self._bad_elements(label, got, failed)
        kernel, model, own = (
            Errors(each.errors[:, is_bad], each.truths[:, is_bad])
            for each in (
                copies.of_the_kernel(label, _COPIES),
                copies.of_the_model(candidate, label, _COPIES),
                stacked([kernel_error(got, oracle.truths[label])]),
            )
        )
        # If the truth itself changes wholly, then so would an error of the maths.
        truth_stays = _share_that_stays(Errors(kernel.truths, kernel.truths))
        if not (copies.anything_moves and truth_stays > 0.5 and own.total / 4 < kernel.total < 4 * own.total):
            return _Behaviour.UNCLEAR
        stays = _share_that_stays(kernel) / truth_stays
        if candidate.level.tf32 and not failed.level.tf32:
            return _Behaviour.FALLS_ANEW if stays < _OF_TRUNCATION else _Behaviour.STAYS
        if stays < _OF_ROUNDING:
            return _Behaviour.FALLS_ANEW
        if stays > _OF_MATHS and _share_that_stays(model) < _OF_ROUNDING:
            return _Behaviour.STAYS
        return _Behaviour.UNCLEAR

    def _bad_elements(self, label: str, got: Tensor, failed: RoundingModel) -> Tensor:
        """A flat mask of the tiles that are over their budget, or of everything if only the whole is."""
        tiles = self._oracle.judge_at(failed, label, got).tiles
        if tiles is None or not got.ndim or not (tiles > 1).any():
            return torch.ones(got.numel(), dtype=torch.bool, device=got.device)
        return (self._oracle.tiling(label).per_index(tiles, got.ndim) > 1).flatten()
