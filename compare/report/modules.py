"""A model's report by module: as a short tree, and as a grid of layers by modules."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ..result import Report, fold
from ..row import Row

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # a key that counts layers or experts


def _pattern(name: str) -> tuple[str, int | None]:
    """Split a name into its first number, and the name with a star in place of each number."""
    first = _NUMBER.search(name)
    return _NUMBER.sub("*", name), int(first[0]) if first else None


def _with_numbers(pattern: str, numbers: Iterable[int | None]) -> str:
    return pattern.replace("*", fold(n for n in numbers if n is not None).replace(" ", ""), 1)


def folded(names: Iterable[str]) -> list[str]:
    """Write the names of like modules once, as in `layers.0-31.mlp`."""
    numbers: dict[str, list[int | None]] = {}
    for pattern, number in map(_pattern, names):
        numbers.setdefault(pattern, []).append(number)
    return [_with_numbers(pattern, found) for pattern, found in numbers.items()]


def _worst(rows: Iterable[Row]) -> Row:
    return max(rows, key=lambda row: (row.status == "fail", row.unjudged, row.severity))


def _rows_by_module(report: Report) -> dict[str, list[Row]]:
    rows: dict[str, list[Row]] = {name: [] for name in report.run["modules"]}
    for row in report.rows:
        if row.check != "end":
            rows.setdefault(row.case, []).append(row)
    return {name: found for name, found in rows.items() if found}


def _verdict(row: Row) -> str:
    if row.status == "fail":
        return "FAIL"
    return "NOT JUDGED" if row.unjudged else "pass"


class Line(NamedTuple):
    """Like modules that have the same verdict."""

    name: str  # indented, and relative to the line that it hangs from
    kind: str
    verdict: str
    worst: Row


def tree_lines(report: Report) -> list[Line]:
    """Return a line for each kind of module. Those that failed, or were not judged, stand apart from the rest."""
    groups: dict[str, dict[str, list[tuple[int | None, str, Row]]]] = {}
    for name, rows in _rows_by_module(report).items():
        (pattern, number), worst = _pattern(name), _worst(rows)
        groups.setdefault(pattern, {}).setdefault(_verdict(worst), []).append((number, name, worst))
    lines = []
    for pattern, by_verdict in groups.items():
        above = [other for other in groups if pattern.startswith(f"{other}.")]
        for verdict, members in by_verdict.items():
            shown = pattern.removeprefix(f"{max(above, key=len)}.") if above else pattern
            numbers = [number for number, _, _ in members]
            if "*" in shown and pattern.count("*") == shown.count("*"):
                shown = _with_numbers(shown, numbers)
            elif len(by_verdict) > 1:
                shown += f" in {_with_numbers('*', numbers)}"
            kind = report.run["modules"].get(members[0][1], "")
            lines.append(Line("  " * len(above) + shown, kind, verdict, _worst(row for _, _, row in members)))
    return lines


class Grid(NamedTuple):
    """The worst row of each module. Those outside the numbered layers are in a last column, under None."""

    layers: list[int | None]
    rows: dict[str, dict[int | None, Row]]


def grid(report: Report) -> Grid:
    cells: dict[str, dict[int | None, list[Row]]] = {}
    for name, rows in _rows_by_module(report).items():
        pattern, number = _pattern(name)
        cells.setdefault(pattern, {}).setdefault(number, []).extend(rows)
    numbers = {number for by_layer in cells.values() for number in by_layer}
    layers = sorted(numbers, key=lambda number: (number is None, number))
    return Grid(layers, {name: {n: _worst(rows) for n, rows in by_layer.items()} for name, by_layer in cells.items()})
