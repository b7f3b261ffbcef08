"""What every view says about a report, as plain text."""

from collections import Counter
from typing import NamedTuple

from ..result import Coverage, Report, fold
from ..row import Kind, Row
from .sensitivity import in_short

SUMMARY_COLUMNS = ("op", "verdict", "cases", "rows", "failed", "unjudged", "rel. error", "budget used", "in", "catches")


def printable(text: object) -> str:
    """Someone else's text, with control characters made visible so that they cannot act."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def number(x: float | None) -> str:
    return "-" if x is None else f"{x:.1e}"


def percent(x: float | None) -> str:
    return "-" if x is None else f"{x:.0%}" if x < 100 else f"{x:.1e}x"


def cell(x: object) -> str:
    return "-" if x is None else f"{x:.3g}" if isinstance(x, float) else str(x)


def tile(row: Row) -> str:
    return ", ".join(f"{axis} {a}" if a == b else f"{axis} {a}-{b}" for axis, (a, b) in (row.worst_tile or {}).items())


class Summary(NamedTuple):
    """One op's line in the table that opens a report. The counts are of rows."""

    op: str
    verdict: str
    coverage: Coverage
    passed: int
    failed: int
    unjudged: int
    worst: Row | None  # the row that used most of its budget
    catches: str  # the smallest fault that would have failed


def summaries(report: Report) -> list[Summary]:
    lines = []
    for op in report.ops:
        rows = [row for row in report.rows if row.op == op]
        failures, unjudged = [row for row in rows if row.status == "fail"], sum(row.unjudged for row in rows)
        if failures:
            verdict = "FAIL"
        elif op in report.unjudged or op in report.never_judged:
            verdict = "NOT JUDGED"
        else:
            verdict = "partial" if unjudged else "pass"
        measured = [row for row in failures or rows if row.worst_tile is not None]
        worst = max(measured, key=lambda row: row.severity, default=None)
        lines.append(
            Summary(
                op,
                verdict,
                report.coverage(op),
                report.counts(op)["pass"],
                len(failures),
                unjudged,
                worst,
                in_short(report, op),
            )
        )
    return lines


def _shortened(case: str) -> str:
    """A generated case's name can be wider than the table."""
    return case if len(case) <= 40 else f"{case[:26]}...{case[-11:]}"


def summary_cells(summary: Summary) -> list[str]:
    """One line of the table, under `SUMMARY_COLUMNS`."""
    cases, judged, _ = summary.coverage
    rows = summary.passed + summary.failed + summary.unjudged
    counts = [cases if judged == cases else f"{judged} of {cases}", rows, summary.failed, summary.unjudged]
    cells = [printable(summary.op), summary.verdict, *map(str, counts)]
    if (worst := summary.worst) is None:
        return [*cells, "-", "-", "", summary.catches]
    where = printable(f"{_shortened(worst.case)}, {worst.tensor}")
    return [*cells, number(worst.relative_error), percent(worst.budget_used), where, summary.catches]


def headline(failures: list[Row]) -> str:
    """Where a case first goes wrong, such as "experts 17-24, first at gate"."""
    staged = [row for row in failures if row.stage]
    first = min((row for row in failures if row.step is not None), key=lambda row: row.step or 0, default=None)
    groups = next((row.groups for row in [*staged, *failures] if row.groups), None) or {}
    parts = [f"{name}{'s' if len(found) > 1 else ''} {fold(found)}" for name, found in groups.items()]
    if staged:
        parts.append(f"first at {staged[0].stage}")
    elif first:
        parts.append(f"first bad step {first.step}, in {first.tensor}")
    return ", ".join(parts)


def case_title(op: str, case: str, failures: list[Row]) -> str:
    return printable(f"FAIL {op} {case}" + (f": {where}" if (where := headline(failures)) else ""))


def detail(row: Row) -> str:
    """One row, as a line."""
    parts = [row.reason] if row.reason else []
    if row.location:
        parts.append(f"at {row.location}")
    if row.max_error is not None:
        parts.append(f"relative error {number(row.relative_error)}, max error {number(row.max_error)}")
    if row.budget_used is not None:
        parts.append(f"{percent(row.budget_used)} of the budget")
    if row.worst_tile:
        parts.append(f"worst at {tile(row)}")
    if row.path:
        parts.append(f"on the path {row.path}")
    if row.explanation:
        parts.append(row.explanation)
    label = " ".join(filter(None, (f"stage {row.stage}" if row.stage else row.check, row.tensor)))
    return printable(f"{label}: {'; '.join(parts)}")


def conditions(report: Report) -> str:
    """The line that says what was run, and where."""
    run = report.run
    versions = ", ".join(
        f"{name} {run['versions'][name]}" for name in ("torch", "triton", "jax") if name in run.get("versions", {})
    )
    parts = [
        f"{run['suite']} suite" if run.get("suite") else "",
        f"seed {run['seed']}" if "seed" in run else "",
    ]
    return printable(" | ".join(filter(None, [", ".join(filter(None, parts)), run.get("device_name"), versions])))


def cases_judged(report: Report, op: str | None = None) -> str:
    cases, judged, whole = report.coverage(op)
    what = "modules" if "modules" in report.run else "cases"
    if whole == judged:
        return f"{judged} of {cases} {what} were judged"
    return f"{judged} of {cases} {what} were judged, {judged - whole} of them only in part"


def mutants_missed(report: Report) -> list[str]:
    """A line for each mutant that was not caught, unless it did not even run."""
    missed = [row for row in report.rows if row.status != "pass" and row.kind is not Kind.INVALID]
    lines = [f"{row.case}: {row.tensor}: {row.reason}" for row in missed]
    return [printable(line) for line in (*lines, *report.run.get("notes", []))]


def _detection(report: Report) -> str:
    caught, kinds = report.counts()["pass"], Counter(row.kind for row in report.rows if row.status != "pass")
    missed = kinds[Kind.SURVIVED] + kinds[Kind.WITHIN_ROUNDING]
    start = "INTERRUPTED: " if report.interrupted else ""
    return (
        f"{start}{len(report.rows)} of {report.run['mutants']} mutants tried in {report.seconds:.0f} s: "
        f"{caught} caught, {kinds[Kind.SURVIVED]} survived, "
        f"{kinds[Kind.WITHIN_ROUNDING]} known to stay within rounding, "
        f"{kinds[Kind.EQUIVALENT]} known to be equivalent, {kinds[Kind.INVALID]} did not run, "
        f"{kinds[Kind.UNREACHED]} are on lines that no case runs, "
        f"{kinds[Kind.TIMED_OUT]} timed out, {kinds[Kind.CRASHED]} crashed their process, "
        f"{sum(row.is_trouble for row in report.rows)} broke the judge. "
        f"Detection: {caught / max(1, caught + missed):.1%}."
    )


def conclusion(report: Report) -> str:
    """The line that gives the verdict."""
    if "diagnosis" in report.run:
        return printable(f"{report.run['diagnosis']}: {report.run.get('sentence', '')}")
    if "mutants" in report.run:
        return _detection(report)
    count = report.counts()
    word = "INTERRUPTED" if report.interrupted else {0: "PASS", 1: "FAIL", 3: "NOT JUDGED"}[report.exit_status]
    if report.partial:
        word = f"{word}, partial ({cases_judged(report)})"
    counts = (
        f"{count['pass']} rows passed, {count['fail']} failed, "
        f"{count['inconclusive']} inconclusive, {count['unsupported']} unsupported"
    )
    if report.first_bad is not None:
        word = f"{word}, first in {printable(report.first_bad) or 'the model itself'}"
    nothing = "no case was finished" if report.interrupted else "no case was selected"
    return f"{word}: {counts if report.rows else nothing}, in {report.seconds:.0f} s"
