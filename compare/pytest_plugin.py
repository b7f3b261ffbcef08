"""The cases that the pytest plugin hands to a test. `kerntwin_pytest.py` has the hooks."""

import argparse
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import pytest

from .commands.in_process import judge_here
from .commands.request import RunRequest, as_pins
from .declare import BaseOp, Case, Kernel
from .harness.device import choose_device
from .report.notes import about_the_cases, about_the_run
from .report.terminal import as_text
from .result import Report, held_to_own_backward, trivial_axes
from .row import Row


class _Suite:
    """All the cases of one marked test. Some rules of the verdict reach across them, so that one case may need others.

    A case that is judged for another's sake is not judged again when its own test comes. Under xdist it may be, since
    that test may come in another process.
    """

    def __init__(self, request: RunRequest) -> None:
        self.request, self.op = request, request.prepare()
        self.cases = request.cases(self.op)
        self._rows: dict[str, list[Row]] = {}
        self._unclaimed: dict[str, Report] = {}

    def _judge(self, case: Case) -> Report:
        report = judge_here(self.request, self.op, [case])
        self._rows[case.name] = report.rows
        return report

    def _all_rows(self) -> Iterator[Row]:
        """The rows of the cases that have been judged, and then those of the others, each as it is needed."""
        yield from (row for rows in list(self._rows.values()) for row in rows)
        for case in self.cases:
            if case.name not in self._rows:
                self._unclaimed[case.name] = self._judge(case)
                yield from self._rows[case.name]

    def first_row(self, is_wanted: Callable[[Row], bool]) -> Row | None:
        """Such a row of any of the cases."""
        return next(filter(is_wanted, self._all_rows()), None)

    def judges(self, result: str) -> bool:
        """Whether any of the cases shows this result to be right or wrong. An optimizer's update needs most of them."""
        if result.rpartition(".")[2] == "update":
            return not Report([self.op.name], list(self._all_rows())).never_judged
        return self.first_row(lambda row: row.is_about_a_result and row.decides and row.result == result) is not None

    def if_only_trivial(self) -> Report | None:
        """The report on all the cases, if the kernel takes only a trivial size. It judges others to find out."""
        remaining = (case for case in self.cases if case.name not in self._rows)
        while trivial_axes(rows := [row for rows in self._rows.values() for row in rows]):
            if (case := next(remaining, None)) is None:
                return Report([self.op.name], rows, self.request.as_run_info())
            self._unclaimed[case.name] = self._judge(case)
        return None

    def report(self, case: Case) -> Report:
        """One case's part of the report that `verify` would give on them all."""
        report = self._unclaimed.pop(case.name, None) or self._judge(case)
        if any(row.lacks_a_backward for row in report.rows):
            if elsewhere := self.first_row(lambda row: row.shows_a_backward):
                return dataclasses.replace(report, rows=held_to_own_backward([*report.rows, elsewhere])[:-1])
        return report


@dataclass(frozen=True)
class GateCase:
    """What a marked test gets as `kerntwin_case`."""

    _suite: _Suite
    _case: Case
    judged: list[str] = field(default_factory=list, compare=False)  # For each `check`: "whole", "partial" or "not".
    unset: list[list[str]] = field(default_factory=list, compare=False)  # For each that judged: `Row.unset`.

    @property
    def op(self) -> BaseOp:
        return self._suite.op

    @property
    def case(self) -> str:
        return self._case.name

    def check(self) -> Report:
        """Judge this case. Some test of the op fails whenever `kerntwin run` would not exit with 0.

        A case that cannot be judged is skipped, as long as another case of the op can be.
        """
        __tracebackhide__ = True
        report = self._suite.report(self._case)
        self.judged.append("not" if report.unjudged else "partial" if report.partial else "whole")
        self.unset.extend(row.unset or [] for row in report.rows if row.decides and row.lengths is not None)
        suite, unjudged_here = self._suite, report.never_judged.get(self.op.name, [])
        if not report.ok:
            if suite.request.strict or report.failures or any(row.is_trouble for row in report.rows):
                pytest.fail(as_text(report), pytrace=False)
            if not (suite.first_row(lambda row: row.decides) and all(map(suite.judges, unjudged_here))):
                pytest.fail(as_text(report), pytrace=False)
        if whole := suite.if_only_trivial():
            pytest.fail("\n".join(about_the_run(whole)), pytrace=False)
        if report.unjudged:
            pytest.skip("; ".join(about_the_cases(report)))
        return report


def gate_cases(
    option: argparse.Namespace,
    op: BaseOp | str,
    kernel: Kernel | str | None = None,
    forward_only: bool = False,
    precision: str | None = None,
    where: Mapping[str, object] | None = None,
    ranks: int | None = None,
) -> list[GateCase]:
    """`option` has pytest's command line, and the other arguments are the marker's."""
    request = RunRequest(
        op,
        kernel,
        device=choose_device(option.kerntwin_device),
        suite=option.kerntwin_suite,
        seed=option.kerntwin_seed,
        strict=option.kerntwin_strict,
        forward_only=forward_only,
        precision=precision,
        where=as_pins(where),
        ranks=ranks,
    )
    suite = _Suite(request)
    if not suite.cases:  # pytest would skip the test in silence.
        raise pytest.UsageError(f"kerntwin: {suite.op.name} has no case in the {request.suite} suite")
    return [GateCase(suite, case) for case in suite.cases]
