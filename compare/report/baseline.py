"""What grew less accurate, or vanished, since an earlier report."""

from ..result import Report, Table, by_case
from ..row import Kind, Row

_NOTICEABLE = 1.25  # A new draw of the same kernel's rounding stays well under this on any tensor of some size.


def _key(row: Row) -> tuple[str, ...]:
    return row.op, row.case, row.check, row.tensor


def _less_accurate(report: Report, baseline: Report) -> Table:
    old = {_key(row): row for row in baseline.rows}
    pairs = [(old[_key(row)], row) for row in report.rows if _key(row) in old]
    worse = []
    for before, now in pairs:
        a, b = before.relative_error, now.relative_error
        grew = a is not None and (now.kind is Kind.NOT_FINITE or (b is not None and b > _NOTICEABLE * a))
        if grew or (before.status == "pass" and now.status != "pass"):
            change = f"{before.status} to {now.status}" if before.status != now.status else ""
            worse.append([now.op, now.case, f"{now.check} {now.tensor}", a, b, b / a if a and b else None, change])
    worse.sort(key=lambda row: (not row[6], -float(row[5] or 0)))
    differing = [name for name in ("seed", "device_name") if report.run.get(name) != baseline.run.get(name)]
    title = f"Less accurate than the baseline: {len(worse)} of the {len(pairs)} rows that both have"
    if differing:
        title += f" (the runs differ in {' and '.join(differing)})"
    return Table(title, ["op", "case", "row", "error before", "error now", "factor", "status"], worse)


def _vanished(report: Report, baseline: Report) -> Table:
    now = {_key(row) for row in report.rows}
    gone = [row for row in baseline.rows if _key(row) not in now]
    title = f"In the baseline, but missing from this run: {len(gone)} of its {len(baseline.rows)} rows"
    if others := [op for op in baseline.ops if op not in report.ops]:
        title += f" (it has {', '.join(others)}, which this run does not)"
    lines = [[*case, ", ".join(f"{row.check} {row.tensor}" for row in rows)] for case, rows in by_case(gone).items()]
    return Table(title, ["op", "case", "rows"], lines)


def against(report: Report, baseline: Report) -> list[Table]:
    """The tables for `--baseline`."""
    tables = [_less_accurate(report, baseline)]
    if (vanished := _vanished(report, baseline)).rows:
        tables.append(vanished)
    return tables
