"""Which choices of an op's space were judged, and which the kernel refused."""

from collections.abc import Iterable, Iterator, Mapping

from ..result import Report, fold


def _listed(choices: Iterable[Mapping[str, str] | None], but: Iterable[Mapping[str, str] | None] = ()) -> str:
    left_out = {pair for choice in but for pair in (choice or {}).items()}
    values: dict[str, dict[str, None]] = {}
    for name, value in (pair for choice in choices for pair in (choice or {}).items() if pair not in left_out):
        values.setdefault(name, {})[value] = None
    return "; ".join(
        f"{name} {fold(map(int, found)) if all(map(str.isdecimal, found)) else ', '.join(found)}"
        for name, found in values.items()
    )


def coverage_lines(report: Report) -> Iterator[str]:
    for op in report.ops:
        rows = [row for row in report.rows if row.op == op]
        if judged := _listed(row.choice for row in rows):
            yield f"{op}: the generated cases that were judged have {judged}"
        if refused := _listed((row.refused for row in rows), but=(row.choice for row in rows)):
            yield f"{op}: the kernel refuses {refused}. Each regime was tried within what it accepts."
