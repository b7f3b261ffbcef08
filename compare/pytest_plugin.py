"""The cases that the pytest plugin hands to a test. `kerntwin_pytest.py` has the hooks; `-p` may name either module."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pytest

from kerntwin_pytest import (  # noqa: F401
    pytest_addoption,
    pytest_configure,
    pytest_generate_tests,
    pytest_runtest_call,
    pytest_terminal_summary,
)

if TYPE_CHECKING:
    from .declare import Op
    from .result import Report


@dataclass(frozen=True)
class GateCase:
    op: "Op"
    case: str
    device: str
    seed: int
    strict: bool = False
    judged: list[str] = field(default_factory=list, compare=False)  # for each check: "whole", "partial" or "not"

    def check(self) -> "Report":
        """Fail the test if a row fails, and skip it if the case could not be judged: that is never a pass."""
        __tracebackhide__ = True
        from .api import verify
        from .report.digest import notes
        from .report.terminal import as_text

        report = verify(
            self.op, suite="full", device=self.device, pattern=self.case, seed=self.seed, strict=self.strict
        )
        self.judged.append("not" if report.unjudged else "partial" if report.partial else "whole")
        if not report.ok and (self.strict or any(row.status == "fail" or row.is_trouble for row in report.rows)):
            pytest.fail(as_text(report), pytrace=False)
        if not report.ok:
            pytest.skip("; ".join(notes(report)))
        return report


def gate_cases(
    option: Any, op: "Op | str", kernel: Callable[..., Any] | str | None = None, forward_only: bool = False
) -> list[GateCase]:
    """`option` has pytest's command line, and the other arguments are the marker's."""
    from .harness.device import choose_device
    from .ops.selection import find_kernel, find_op, select

    device = choose_device(option.kerntwin_device)
    op = find_op(op) if isinstance(op, str) else op
    op = op if kernel is None else op.with_kernel(find_kernel(kernel))
    op = op.forward_only() if forward_only else op
    chosen = select([op.on_ranks(None)], option.kerntwin_suite, None)
    if not chosen:  # pytest would skip the test in silence.
        raise pytest.UsageError(f"kerntwin: {op.name} has no case in the {option.kerntwin_suite} suite")
    return [GateCase(op, case.name, device, option.kerntwin_seed, option.kerntwin_strict) for _, case in chosen]
