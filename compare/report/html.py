"""The report as one HTML page that needs no other file and runs no script."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from ..result import Report, by_case
from ..row import Row
from . import text
from .coverage import judged_values
from .modules import grid
from .notes import all_notes
from .sensitivity import by_result

_MAPS_SHOWN = 12
_BARRED = ("accuracy", "gradients", "trajectory", "recorded")
_WIDTH, _HEIGHT = 300, 120


def _colour(used: float | None) -> str:
    """A shade of blue within the budget, and red beyond it."""
    return "#d1352b" if used is None or used > 1 else f"hsl(210 70% {96 - 56 * float(used):.0f}%)"


def _plot(
    title: str, x_name: str, xs: Sequence[float], series: Mapping[str, Sequence[float | None]]
) -> dict[str, Any] | None:
    """Lines on a log scale, as SVG coordinates."""
    points = {
        name: [(x, math.log10(y)) for x, y in zip(xs, ys, strict=True) if y and y > 0] for name, ys in series.items()
    }
    logs = [y for line in points.values() for _, y in line]
    if len(xs) < 2 or not logs:
        return None
    low = math.floor(min(logs))
    high = max(math.ceil(max(logs)), low + 1)
    lines = {
        name: " ".join(
            f"{(x - xs[0]) / (xs[-1] - xs[0]) * _WIDTH:.1f},{(high - y) / (high - low) * _HEIGHT:.1f}" for x, y in line
        )
        for name, line in points.items()
    }
    return {"title": title, "x": x_name, "first": xs[0], "last": xs[-1], "low": low, "high": high, "lines": lines}


def _plots(report: Report) -> list[dict[str, Any]]:
    plots = []
    for table in report.tables:
        if table.curve:
            xs, *columns = zip(*table.rows, strict=True)
            named = zip(table.columns[1:], columns, strict=True)
            curves = {name: ys for name, ys in named if not isinstance(ys[0], str)}
            plots.append(_plot(table.title, table.columns[0], xs, curves))
    stepped = [row for row in report.rows if row.curves and row.check != "stages"]
    stepped.sort(
        key=lambda row: (row.status != "fail", -max(map(len, (row.curves or {}).values())), row.check != "drift")
    )
    for row in stepped[:6]:
        series = {name.replace("_", " "): ys for name, ys in (row.curves or {}).items()}
        plots.append(
            _plot(f"{row.case}: {row.check} {row.tensor}", "step", range(max(map(len, series.values()))), series)
        )
    return [plot for plot in plots if plot]


def _worst_by_tensor(report: Report, op: str) -> list[Row]:
    worst: dict[str, Row] = {}
    judged = [row for row in report.rows if row.op == op and row.worst_tile is not None and row.check in _BARRED]
    for row in sorted(judged, key=_badness):
        worst[row.result] = row
    return sorted(worst.values(), key=_badness, reverse=True)


def _badness(row: Row) -> float:
    return math.inf if row.budget_used is None else row.budget_used


def _maps(report: Report) -> list[Row]:
    """The rows whose error maps are shown: those that failed, or else the most detailed one of each op."""
    mapped = [row for row in report.rows if row.error_map]
    if failed := [row for row in mapped if row.status == "fail"]:
        return failed[:_MAPS_SHOWN]
    mapped.sort(key=lambda row: sum(map(len, (row.error_map or {})["values"])))
    return list({row.op: row for row in mapped}.values())


def _by_group(report: Report) -> list[Row]:
    """The row that is shown by group: the first stage that fails, or else the one with the most groups."""
    staged = [row for row in report.rows if row.stage and row.curves]
    return sorted(staged, key=lambda row: (row.status != "fail", -max(map(len, (row.curves or {}).values()))))[:1]


def _visible(x: object) -> object:
    return x if hasattr(x, "__html__") else text.printable(x)


def as_html(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    is_a_model = "modules" in report.run
    return environment.get_template("page.html").render(
        report=report,
        text=text,
        notes=all_notes(report),
        covered=judged_values(report),
        colour=_colour,
        sensitivity=by_result(report),
        summary=[text.summary_cells(s) for s in text.summaries(report)],
        failed_cases=by_case(report.failures),
        by_group=_by_group(report),
        bars={op: _worst_by_tensor(report, op) for op in report.ops if not is_a_model},
        modules=grid(report) if is_a_model else None,
        maps=_maps(report),
        plots=_plots(report),
        width=_WIDTH,
        height=_HEIGHT,
    )
