"""What grew less accurate since an earlier report."""

from ..result import Report, Table

_NOTICEABLE = 1.25  # A new draw of the same kernel's rounding stays well under this on any tensor of some size.


def against(report: Report, baseline: Report) -> Table:
    old = {(row.op, row.case, row.check, row.tensor): row for row in baseline.rows}
    pairs = [(old[key], row) for row in report.rows if (key := (row.op, row.case, row.check, row.tensor)) in old]
    worse = []
    for before, now in pairs:
        a, b = before.relative_error, now.relative_error
        grew = a is not None and b is not None and b > _NOTICEABLE * a
        if grew or (before.status == "pass" and now.status != "pass"):
            change = f"{before.status} to {now.status}" if before.status != now.status else ""
            worse.append([now.op, now.case, f"{now.check} {now.tensor}", a, b, b / a if a and b else None, change])
    worse.sort(key=lambda row: (not row[6], -float(row[5] or 0)))
    differing = [name for name in ("seed", "device_name") if report.run.get(name) != baseline.run.get(name)]
    title = f"Less accurate than the baseline: {len(worse)} of the {len(pairs)} rows that both have"
    title += f" (the runs differ in {' and '.join(differing)})" if differing else ""
    return Table(title, ["op", "case", "row", "error before", "error now", "factor", "status"], worse)
