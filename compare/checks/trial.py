"""What the checks of one case share, and what the runner needs of each kind of op."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from ..declare import Case
from ..declare.case import Choice
from ..declare.drawn import Drawn, OpKind
from ..errors import describe
from ..harness.failure import KernelFailure
from ..row import Kind, Row


def sought(explain: Callable[..., str | None], *args: object) -> str | None:
    """What `explain` gives as a failure's cause. If seeking it raises, the verdict stands all the same."""
    try:
        return explain(*args)
    except Exception as error:
        return f"its cause could not be sought: {describe(error).splitlines()[0]}"


class Trial(Drawn[OpKind]):
    """One case while it is checked."""

    def __init__(self, op: OpKind, case: Case, device: str, seed: int) -> None:
        super().__init__(op, case, device, seed)
        self.failed = False  # whether a check has failed so far
        self.explains = True  # whether to seek a failure's cause, which takes more runs of the reference

    def restart(self, op: OpKind | None = None) -> None:
        """Forget what the kernel did, and keep the budgets. `op` is this op with another kernel."""
        self.op, self.failed = op or self.op, False

    @property
    def choice(self) -> Choice:
        """The values that are judged, if a Space made the case."""
        return self.case.choice

    def no_rule_rows(self, primitives: Iterable[str]) -> Iterator[Row]:
        for primitive in primitives:
            reason = f"the rounding model has no rule for `{primitive}`, and takes it for one step of arithmetic"
            yield self.row("model", primitive, "info", kind=Kind.NO_RULE, reason=reason)

    def failure_row(self, check: str, failure: KernelFailure, tensor: str = "") -> Row:
        """The row for a call that gave no usable result."""
        may_decline = self.case.optional and not self.op.own_kernel
        if may_decline and failure.kind is Kind.RAISED and check in ("accuracy", "trajectory"):
            reason = f"this case's arguments are optional, and {failure}"
            return self.row(check, tensor, "unsupported", **failure.fields() | {"kind": Kind.REFUSED, "reason": reason})
        return self.row(check, failure.tensor or tensor, failure.status(self.op), **failure.fields())


class Pass(NamedTuple):
    """One thing that a benchmark times, such as the forward."""

    name: str
    backward: bool
    prepare: Callable[[Callable[..., Any]], Callable[[], Any]]  # from a kernel to one call of it
    by_wall_clock: bool = False  # if the launches are its cost


class Exam(Protocol):
    """How one kind of op is examined on one case. The kinds are a function and an optimizer."""

    @property
    def trial(self) -> Trial[Any]: ...

    def checks(self) -> Iterator[tuple[str, Callable[[Any], Iterator[Row]]]]:
        """The checks by name, in order. Each is chosen once the earlier ones have run, and is given the trial."""

    def exercise(self) -> None:
        """Run the kernel, and judge nothing."""

    def probe(self) -> None:
        """Call the kernel as cheaply as can be, to learn whether it refuses the case."""

    def passes(self) -> list[Pass]:
        """What a benchmark times."""
