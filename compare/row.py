"""A row: one check of one tensor in one case."""

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any, Literal

from .errors import describe, is_out_of_room, origin

Status = Literal["pass", "fail", "inconclusive", "unsupported", "info"]
_OF_A_FUNCTIONS_RESULTS = ("accuracy", "gradients", "distribution")
_DECISIVE = ("distribution", "accuracy", "gradients", "trajectory", "convergence", "shards", "mutant", "recorded")
# The first reports of schema 1 lack these fields.
_STORED_WHEN_SET = (
    "kind",
    "location",
    "traceback",
    "precision",
    "explanation",
    "choice",
    "refused",
    "path",
    "sensitivity",
    "dtype",
    "lengths",
    "unset",
)


class Kind(enum.StrEnum):
    """Why a row is not a pass. Code reads this; `reason` says the same to a person."""

    # The kernel is at fault.
    OVER_BUDGET = "over_budget"
    NOT_FINITE = "not_finite"  # NaN or infinite where the truth is not, or the other way round
    NOT_EQUAL = "not_equal"  # integers or booleans
    OTHER_DISTRIBUTION = "other_distribution"  # of a random result
    MALFORMED = "malformed"  # a result of the wrong type, shape, dtype or device
    BAD_MEMORY = "bad_memory"  # an access outside its tensors, a write to an input, or a read of unwritten memory
    NOT_REPEATABLE = "not_repeatable"
    RANKS_DISAGREE = "ranks_disagree"  # on a result that is replicated
    BROKEN_PROPERTY = "broken_property"
    RAISED = "raised"
    REFUSED_VALUES = "refused_values"  # at shapes, dtypes and options that it accepts
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"
    # The kernel declined. These are failures too where the op does not allow them.
    REFUSED = "refused"
    NO_BACKWARD = "no_backward"
    # Nobody is at fault.
    UNAVAILABLE = "unavailable"  # This machine lacks what the case needs.
    DECLINED = "declined"  # The kernel raises on some strides or in some way of calling, and so misleads nobody.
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
    """One check of one tensor in one case. A figure that is not finite, or does not apply, is None.

    Args:
        op: The op's name.
        case: The case's name.
        check: The check's name, such as "accuracy".
        tensor: The path of an input or a result. The gradient of `x` is `dx`.
        status: "pass", "fail", "inconclusive", "unsupported", or "info" for a figure that is not judged.
        reason: Why, in words.
        relative_error: The 2-norm of the error against fp64, over that of the truth.
        max_error: The largest absolute difference from the truth.
        relative_spread: The relative error that rounding alone explains.
        budget_used: The larger share, of the whole tensor's budget and of its worst tile's. 1 is all of it.
        worst_tile: The first and the last index of that tile, along each named axis.
        stage: The step inside the kernel.
        step: The optimizer's step.
        value: The figure of an "info" row.
        groups: The experts or ranks that explain a failure, such as `{"expert": [17, 18]}`.
        curves: Figures by step or by group.
        error_map: The budget used over two axes, with the keys "axes", "extents" and "values".
        repeat: The command that runs this case again.
        kind: Why it is not a pass, for a program to read.
        location: The user's own file and line, if something was raised.
        traceback: All of that exception.
        precision: The level that it was judged at, such as "fused". A reference with marks has none.
        explanation: What would explain an error that is over its budget.
        choice: The values that a generated case was judged with, by dimension.
        refused: The values that it was to have, but which the kernel refused.
        path: The code path that the op's own kernel took, if it has several.
        sensitivity: Of a pass: the smallest relative error in the result's scale that would have failed. It is 0 for
            a result that must be exact.
        dtype: The case's working dtype, such as "bf16". For an optimizer, it is that of the row's parameter.
        lengths: The length of each axis of the inputs, on one row of each call that was judged or refused.
        unset: The kernel's parameters that this case left at their defaults, on that same row.

    Example:
        >>> row = compare.verify("matmul", torch.matmul, pattern="usual-fp32").rows[0]
        >>> row.check, row.tensor, row.status
        ('accuracy', 'y', 'pass')
    """

    op: str
    case: str
    check: str
    tensor: str
    status: Status
    reason: str = ""
    relative_error: float | None = None
    max_error: float | None = None
    relative_spread: float | None = None
    budget_used: float | None = None
    worst_tile: dict[str, list[int]] | None = None
    stage: str | None = None
    step: int | None = None
    value: float | None = None
    groups: dict[str, list[int]] | None = None
    curves: dict[str, list[float | None]] | None = None
    error_map: dict[str, Any] | None = None
    repeat: str = ""
    kind: Kind | None = None
    location: str | None = None
    traceback: str | None = None
    precision: str | None = None
    explanation: str | None = None
    choice: dict[str, str] | None = None
    refused: dict[str, str] | None = None
    path: str | None = None
    sensitivity: float | None = None
    dtype: str | None = None
    lengths: dict[str, int] | None = None
    unset: list[str] | None = None

    @property
    def result(self) -> str:
        """Which result it is about. An optimizer's rows, such as p0.update and p1.update, are about the same one."""
        return self.tensor.rpartition(".")[2] if self.check == "trajectory" else self.tensor

    @property
    def is_about_a_result(self) -> bool:
        """Whether it holds an output, a gradient or an optimizer's update to its budget."""
        return self.check in _OF_A_FUNCTIONS_RESULTS or (self.check == "trajectory" and self.result == "update")

    @property
    def decides(self) -> bool:
        """Whether it shows a result to be right or wrong. Leaving its inputs alone earns a kernel nothing."""
        return self.status == "fail" or (self.status == "pass" and self.check in _DECISIVE)

    @property
    def unjudged(self) -> bool:
        """Whether it is inconclusive or unsupported."""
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
        """A key for picking the worst of several rows. A failure with no figure is past every figure."""
        failed = self.status == "fail"
        return failed, (float("inf") if failed else 0.0) if self.budget_used is None else self.budget_used

    def to_json(self) -> dict[str, Any]:
        return {
            name: x for name, x in dataclasses.asdict(self).items() if x is not None or name not in _STORED_WHEN_SET
        }


def trouble_row(op: str, case: str, check: str, error: BaseException) -> Row:
    """The row for an exception outside the kernel: in the judge, in the reference, or in drawing the inputs."""
    kind, what = Kind.JUDGE_BROKE, "the check itself broke"
    if is_out_of_room(error):
        kind, what = Kind.OUT_OF_ROOM, "memory or disk ran out"
    reason = f"{what}, outside the kernel: {describe(error)}"
    return Row(op, case, check, "", "inconclusive", reason, kind=kind, **origin(error))
