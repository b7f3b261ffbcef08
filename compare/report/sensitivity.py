"""What a pass could have seen: the smallest error of the maths that would have failed, for each result and dtype."""

from ..result import Report, Table
from ..row import Row

_CHECKS = ("accuracy", "gradients", "persistence", "trajectory")


def _as_text(sensitivity: float | None) -> str:
    if sensitivity is None:
        return "-"
    if sensitivity == 0:
        return "exact"
    return f"{100 * sensitivity:.2g}%" if sensitivity >= 1e-4 else f"{sensitivity:.0e}"


def _best(rows: list[Row]) -> dict[str, dict[str, float]]:
    """Return the best sensitivity by result and dtype. That of all zeros is 0, and says nothing beside another."""
    found: dict[str, dict[str, list[float]]] = {}
    for row in rows:
        if row.status == "pass" and row.check in _CHECKS and row.dtype and row.sensitivity is not None:
            found.setdefault(row.result, {}).setdefault(row.dtype, []).append(row.sensitivity)
    return {
        result: {dtype: min(filter(None, each), default=0.0) for dtype, each in by_dtype.items()}
        for result, by_dtype in found.items()
    }


def by_result(report: Report) -> Table | None:
    """The best of any case, for each result of each op that has no failure."""
    if "modules" in report.run:  # Its results have no names in common.
        return None
    failed = {row.op for row in report.failures}
    best = {op: _best([row for row in report.rows if row.op == op]) for op in report.ops if op not in failed}
    dtypes = sorted({dtype for of_op in best.values() for by_dtype in of_op.values() for dtype in by_dtype})
    rows = [
        [op, result, *(_as_text(by_dtype.get(dtype)) for dtype in dtypes)]
        for op, of_op in best.items()
        for result, by_dtype in of_op.items()
    ]
    return Table("The smallest fault that would have been caught", ["op", "result", *dtypes], rows) if rows else None


def in_short(report: Report, op: str) -> str:
    """For an op's line in the summary: the figure of its first result, in the dtype where that is largest."""
    by_dtype = next(iter(_best([row for row in report.rows if row.op == op]).values()), None)
    if not by_dtype or "modules" in report.run or any(row.op == op for row in report.failures):
        return "-"
    dtype = max(by_dtype, key=by_dtype.__getitem__)
    return f"{_as_text(by_dtype[dtype])} in {dtype}"
