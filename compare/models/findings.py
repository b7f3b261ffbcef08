"""What comes of judging a model, before it is a report."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..row import Row, Status
from .calls import Seen
from .parts import Followed, Part, Port
from .weights import Weight

THE_MODEL = "(model)"  # what a report calls the module whose name is ""


class Finding(NamedTuple):
    """A row, and where it stands in the order of execution."""

    row: Row
    module: str
    order: tuple[int, int]  # The weights come first, then the forward, and then the backward.
    port: Port | None = None


@dataclass
class Judged:
    """All that came of one part."""

    findings: list[Finding] = field(default_factory=list)
    spreads: dict[Seen, float] = field(default_factory=dict)  # the relative error that rounding adds to each result
    transposed: list[Weight] = field(default_factory=list)  # The part would pass if these were transposed.
    near_ties: int = 0  # the rows that the model ranked otherwise than the truth, on the same inputs
    by_budget_alone: bool = False  # It works in 16 bits, and its formula could not be compared with the reference's.

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.row.status == "fail"]


class Cut(NamedTuple):
    """The reference in parts, and the verdict on each."""

    followed: Followed
    apart: frozenset[str]  # the modules that differ in form
    judged: dict[Part, Judged]

    @property
    def parts(self) -> list[Part]:
        return self.followed.parts


class Setting(NamedTuple):
    """What holds for all the parts of a run."""

    op: str
    device: str
    seed: int
    tokens: Tensor | None  # [batch, tokens], True for those that are no padding
    ends_finite: bool  # Whether the model's own results are.
    allows_tf32: Callable[[Part], bool]
    on_the_host: bool = False  # Whether the truth is computed there, for a part that the GPU has no room for.

    def finding(
        self, module: str, time: int, check: str, tensor: str, status: Status, port: Port | None = None, **fields: Any
    ) -> Finding:
        """Make a finding about what crossed a boundary at this time."""
        order = {"weights": (0, time), "gradients": (2, -time)}.get(check, (1, time))
        return Finding(Row(self.op, module or THE_MODEL, check, tensor, status, **fields), module, order, port)
