"""The verdict on the error that stays when the inputs move. docs/verdict.md explains these constants."""

import math
from typing import NamedTuple

from torch import Tensor

from .models import RoundingModel
from .moved import Errors, MovedCopies, kernel_error, stacked

# A kernel may round at places that the model lacks, and some of that stays. These are shares of the spread.
STAYING_LIMIT = 0.6  # for an error of any form
SCALE_LIMIT = 0.25  # for a multiple of the truth, which such roundings hardly ever add up to
HARDWARE_ERROR = 2.0**-11  # An approximate instruction, such as tanh.approx, errs smoothly by up to this.
_COUNTS = (4, 8, 16, 32)  # of copies. The next is tried only while the error seems to be over its limit.
_STANDARD_ERRORS = 5  # by which it must be over that
_GROSS = 8  # spreads. A copy that errs by more has met a near tie, or is no valid input for the kernel.
_NARROW_CONSTANTS = ((True, True), (False, True), (True, False))  # whether the scalars are rounded, and the tables


def least_limit(spread: float) -> float:
    """The smallest relative error that this verdict could fail, at best."""
    return max(SCALE_LIMIT * spread, HARDWARE_ERROR)


class Finding(NamedTuple):
    """All sizes are relative to the truth."""

    staying: float  # the norm of the error that stays
    limit: float
    scale: float  # the part of the error that is a multiple of the truth
    scale_limit: float
    share: float  # The larger share of a limit that is surely used. Above 1, the result fails.
    sensitivity: float

    @property
    def seems_over(self) -> bool:
        return self.staying > self.limit or abs(self.scale) > self.scale_limit


def _weigh(kernel: Errors, model: Errors, spread: float) -> Finding:
    """The model's errors show how much of an honest kernel's rounding stays on these very inputs."""
    count, modelled = len(kernel.errors), model.staying()
    limit = max(STAYING_LIMIT * spread, HARDWARE_ERROR) + 2 * modelled
    # In a result of few numbers, an error of any form lies partly along the truth.
    numbers = kernel.numbers
    scale_limit = min(limit, least_limit(spread) + modelled + 3 * limit / math.sqrt(numbers))
    scales = kernel.along_the_truth
    chance = _STANDARD_ERRORS * max(float(scales.std()), spread / math.sqrt(numbers)) / math.sqrt(count)
    scale = float(scales.mean())
    share = max(kernel.staying(-_STANDARD_ERRORS) / limit, (abs(scale) - chance) / scale_limit, 0)
    return Finding(kernel.staying(), limit, scale, scale_limit, share, scale_limit + chance + abs(scale))


def _is_in_the_case_itself(own: Errors, copies: Errors, finding: Finding, spread: float) -> bool:
    """Whether the unmoved inputs show the error too. If not, the moves have broken what the kernel may rely on."""
    if abs(finding.scale) > finding.scale_limit:
        on_own, on_copies = math.copysign(1, finding.scale) * float(own.along_the_truth), abs(finding.scale)
        limit = finding.scale_limit
    else:
        mean = copies.errors.double().mean(0)
        on_own, on_copies = float(own.errors[0].double() @ mean / mean.norm()), finding.staying**2 / float(mean.norm())
        limit = finding.limit
    return on_own >= min(on_copies / 2, limit) - 3 * spread / math.sqrt(own.numbers)


def judge_staying(
    copies: MovedCopies, model: RoundingModel, label: str, got: Tensor, truth: Tensor, spread: float
) -> Finding | None:
    """Judge one result. None if the moved copies say nothing about it.

    Args:
        copies: The kernel and the truth on moved inputs.
        model: The level at which the kernel is taken to round.
        label: The result.
        got: What the kernel gave on the case's own inputs.
        truth: What the reference gave on those.
        spread: The model's relative spread on those.
    """
    for count in _COUNTS:
        kernel = copies.of_the_kernel(label, count)
        is_usable = (kernel.errors.norm(dim=1) <= _GROSS * spread) & kernel.truths.any(1)
        if is_usable.sum() < max(3, count / 2):
            return None
        of_model = copies.of_the_model(model, label, count).kept(is_usable)
        finding = _weigh(kernel.kept(is_usable), of_model, spread)
        if not finding.seems_over or (finding.share > 1 and count > _COUNTS[0]):
            break
    if finding.share <= 1:
        return finding
    if not _is_in_the_case_itself(stacked([kernel_error(got, truth)]), kernel.kept(is_usable), finding, spread):
        return None
    for scalars, tables in _NARROW_CONSTANTS:
        explained = copies.of_narrow_constants(model, label, count, scalars, tables).errors
        rest = _weigh(kernel._replace(errors=kernel.errors - explained).kept(is_usable), of_model, spread)
        if rest.share <= 1:
            return rest
    return finding
