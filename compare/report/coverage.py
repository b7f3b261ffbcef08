"""Which choices of an op's space were judged, and which the kernel refused."""

from collections.abc import Iterable, Mapping

from ..result import Report, fold


def _values(choices: Iterable[Mapping[str, str] | None]) -> list[tuple[str, str]]:
    """Each dimension and value that occurs in these choices, once."""
    return list(dict.fromkeys(pair for choice in choices if choice for pair in choice.items()))


def _listed(values: Iterable[tuple[str, str]]) -> str:
    by_dimension: dict[str, list[str]] = {}
    for dimension, value in values:
        by_dimension.setdefault(dimension, []).append(value)
    return "; ".join(
        f"{dimension} {fold(map(int, found)) if all(map(str.isdecimal, found)) else ', '.join(found)}"
        for dimension, found in by_dimension.items()
    )


def judged_values(report: Report) -> list[str]:
    """A line for each op, with every value that its generated cases had. These are too long for a terminal."""
    judged = {op: _listed(_values(row.choice for row in report.rows if row.op == op)) for op in report.ops}
    return [f"{op}: the generated cases that were judged have {values}" for op, values in judged.items() if values]


def refused_values(report: Report) -> list[str]:
    """A line for each op whose kernel refused some value in every case that had it."""
    lines = []
    for op in report.ops:
        rows = [row for row in report.rows if row.op == op]
        judged = set(_values(row.choice for row in rows))
        if refused := _listed(pair for pair in _values(row.refused for row in rows) if pair not in judged):
            lines.append(f"{op}: the kernel refuses {refused}. Each regime was tried within what it accepts.")
    return lines
