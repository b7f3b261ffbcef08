"""A row: one check of one tensor in one case."""

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any, Literal

from .errors import describe, is_out_of_room, origin

Status = Literal["pass", "fail", "inconclusive", "unsupported", "info"]
_DECISIVE = ("accuracy", "gradients", "trajectory", "convergence", "shards", "mutant", "recorded")
_STORED_WHEN_SET = (
    "kind",
    "location",
    "traceback",
    "precision",
    "explanation",
    "choice",
    "refused",
    "path",
)  # The first reports of schema 1 lack these.


class Kind(enum.StrEnum):
    """Why a row is not a pass. Code reads this; `reason` says the same to a person."""

    # The kernel is at fault.
    OVER_BUDGET = "over_budget"
    NOT_FINITE = "not_finite"  # NaN or infinite where the truth is not, or the other way round
    NOT_EQUAL = "not_equal"  # integers or booleans
    MALFORMED = "malformed"  # a result of the wrong type, shape, dtype or device
    BAD_MEMORY = "bad_memory"  # an access outside its tensors, a write to an input, or a read of unwritten memory
    NOT_REPEATABLE = "not_repeatable"
    RANKS_DISAGREE = "ranks_disagree"  # on a result that is replicated
    BROKEN_PROPERTY = "broken_property"
    RAISED = "raised"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"
    # The kernel declined. These are failures too where the op does not allow them.
    REFUSED = "refused"
    NO_BACKWARD = "no_backward"
    # Nobody is at fault.
    UNAVAILABLE = "unavailable"  # This machine lacks what the case needs.
    TOO_NOISY = "too_noisy"  # Rounding alone explains so much that a pass would mean nothing.
    NO_RULE = "no_rule"  # The rounding model does not know one of the reference's primitives.
    NOT_VARIED = "not_varied"  # An optimizer's constructor lacks an option.
    # The judge is in trouble, and the run exits with 3.
    OUT_OF_ROOM = "out_of_room"  # memory or disk
    JUDGE_BROKE = "judge_broke"
    # A mutant that was not caught.
    SURVIVED = "survived"
    UNREACHED = "unreached"  # It survived on a line that no case runs.
    EQUIVALENT = "equivalent"
    WITHIN_ROUNDING = "within_rounding"
    INVALID = "invalid"


@dataclass(frozen=True)
class Row:
    """A figure that is not finite, or does not apply, is None."""

    op: str
    case: str
    check: str
    tensor: str
    status: Status
    reason: str = ""
    relative_error: float | None = None
    max_error: float | None = None
    relative_spread: float | None = None  # the relative error that rounding alone explains
    budget_used: float | None = None  # the larger share, of the whole tensor's budget and its worst tile's; 1 is all
    worst_tile: dict[str, list[int]] | None = None  # axis: [first, last]
    stage: str | None = None
    step: int | None = None
    value: float | None = None  # of an "info" row
    groups: dict[str, list[int]] | None = None  # such as {"expert": [17, 18]}: those that explain the failure
    curves: dict[str, list[float | None]] | None = None  # figures by step or by group
    error_map: dict[str, Any] | None = None  # the budget used, over two axes: {"axes", "extents", "values"}
    repeat: str = ""  # the command that runs this case again
    kind: Kind | None = None
    location: str | None = None  # the user's own file and line, if something was raised
    traceback: str | None = None
    precision: str | None = None  # such as "fused": the level that it was judged at, unless the reference has marks
    explanation: str | None = None  # of an error that is over its budget
    choice: dict[str, str] | None = None  # of a generated case: the value that was judged, by dimension
    refused: dict[str, str] | None = None  # and those that it was to have, but the kernel refused
    path: str | None = None  # the code path that the op's own kernel took, if it has several

    @property
    def decides(self) -> bool:
        """Whether it shows a result to be right or wrong. Leaving its inputs alone earns a kernel nothing."""
        return self.status == "fail" or (self.status == "pass" and self.check in _DECISIVE)

    @property
    def unjudged(self) -> bool:
        return self.status in ("inconclusive", "unsupported")

    @property
    def lacks_a_backward(self) -> bool:
        """Whether the kernel gave no gradient, on an op that allows a kernel to have no backward at all."""
        return self.kind is Kind.NO_BACKWARD and self.status == "unsupported"

    @property
    def shows_a_backward(self) -> bool:
        """Whether the kernel gave a gradient that was measured."""
        return self.check == "gradients" and self.worst_tile is not None

    @property
    def is_trouble(self) -> bool:
        """Whether the judge, and not the kernel, kept this from being checked."""
        return self.kind in (Kind.OUT_OF_ROOM, Kind.JUDGE_BROKE)

    @property
    def severity(self) -> tuple[bool, float]:
        """For picking the worst of several rows. A failure with no figure is past every figure."""
        failed = self.status == "fail"
        return failed, (float("inf") if failed else 0.0) if self.budget_used is None else self.budget_used

    def to_json(self) -> dict[str, Any]:
        return {
            name: x for name, x in dataclasses.asdict(self).items() if x is not None or name not in _STORED_WHEN_SET
        }


def trouble_row(op: str, case: str, check: str, error: BaseException) -> Row:
    """For an exception outside the kernel: in the judge, in the reference, or in drawing the inputs."""
    kind, what = Kind.JUDGE_BROKE, "the check itself broke"
    if is_out_of_room(error):
        kind, what = Kind.OUT_OF_ROOM, "memory or disk ran out"
    reason = f"{what}, outside the kernel: {describe(error)}"
    return Row(op, case, check, "", "inconclusive", reason, kind=kind, **origin(error))
