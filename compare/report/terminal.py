"""The report in a terminal: one line per op, then detail only for what failed."""

import io
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..result import Report, by_case
from . import notes, text
from .modules import tree_lines
from .sensitivity import by_result

_ROWS_SHOWN, _TABLE_ROWS_SHOWN = 8, 32
_NOTES_SHOWN, _LONGEST_NOTE = 6, 230  # in a report that passes
_RESULTS_SHOWN = 6  # With more, the summary's own column must do.
_COLOURS = {"pass": "green", "FAIL": "bold red", "NOT JUDGED": "yellow", "partial": "yellow"}


class _Stream:
    """stdout or stderr. What it cannot encode is escaped, and once it is closed or full, the run goes on without it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, data: str) -> None:
        encoding = self._stream.encoding or "utf-8"
        try:
            self._stream.write(data.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()
        except OSError:  # Python flushes again at exit, and would then change the exit status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def new_console(stderr: bool = False, **options: Any) -> Console:
    """Markup is off everywhere: names and messages come from users."""
    options = {"file": _Stream(sys.stderr if stderr else sys.stdout)} | options
    console = Console(markup=False, emoji=False, highlight=False, **options)
    if not console.is_terminal:
        console.width = max(console.width, 160)
    return console


def _line(console: Console, line: str, style: str = "") -> None:
    console.print(Text(line, style), soft_wrap=True)


def _table(console: Console, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in columns:
        table.add_column(Text(text.printable(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(text.printable(cell), _COLOURS.get(cell, "")) for cell in map(text.cell, row)))
    console.print(table)


def _show_failures(report: Report, console: Console) -> None:
    for (op, case), rows in by_case(report.failures).items():
        _line(console, "\n" + text.case_title(op, case, rows), "bold red")
        shown = rows[:_ROWS_SHOWN]
        if (first_stage := next((row for row in rows if row.stage), None)) and first_stage not in shown:
            shown.append(first_stage)
        for row in shown:
            _line(console, f"  {text.detail(row)}")
        if len(rows) > len(shown):
            _line(console, f"  and {len(rows) - len(shown)} more failed rows, which --json lists")
        if rows[0].repeat:
            _line(console, f"  repeat: {text.printable(rows[0].repeat)}")


def _show_modules(report: Report, console: Console) -> None:
    lines = [
        (name, kind, verdict, text.percent(worst.budget_used), worst.tensor)
        for name, kind, verdict, worst in tree_lines(report)
    ]
    _table(console, ("module", "class", "verdict", "budget used", "in"), lines)


def _show_evidence(report: Report, console: Console) -> None:
    for table in report.tables:
        if table.curve and "modules" in report.run:  # A line for each layer is for a picture.
            continue
        _line(console, "\n" + text.printable(table.title), "bold")
        if table.rows:
            _table(console, table.columns, table.rows[:_TABLE_ROWS_SHOWN])
        if (more := len(table.rows) - _TABLE_ROWS_SHOWN) > 0:
            _line(console, f"and {more} more rows, which --json and --html list", "dim")


def _within_one_screen(lines: list[str]) -> list[str]:
    """The first notes, each without its middle if it is long."""
    half = _LONGEST_NOTE // 2
    shown = [line if len(line) <= _LONGEST_NOTE else f"{line[:half]} ... {line[-half:]}" for line in lines]
    if len(shown) <= _NOTES_SHOWN + 1:
        return shown
    return [*shown[:_NOTES_SHOWN], f"and {len(shown) - _NOTES_SHOWN} more notes, which --markdown and --html list"]


def show(report: Report, console: Console) -> None:
    """Print a report. One that passes fits a screen, unless it has tables of evidence."""
    style = "bold red"
    if report.ok:
        style = "bold yellow" if report.partial else "bold green"
    if "mutants" in report.run:
        for line in text.mutants_missed(report):
            _line(console, line)
        _line(console, text.conclusion(report), style)
        return
    is_replay = "diagnosis" in report.run
    if is_replay:
        _line(console, text.conclusion(report) + "\n", style)
    _line(console, text.conditions(report), "dim")
    if "modules" in report.run:
        _show_modules(report, console)
    elif report.rows or (report.ops and not is_replay):
        _table(console, text.SUMMARY_COLUMNS, map(text.summary_cells, text.summaries(report)))
    if (table := by_result(report)) and len(table.rows) <= _RESULTS_SHOWN and not is_replay:
        _line(console, f"\n{table.title}", "bold")
        _table(console, table.columns, table.rows)
    _show_failures(report, console)
    _show_evidence(report, console)
    _line(console, "")
    about_the_cases = notes.about_the_cases(report)
    for line in (
        *(_within_one_screen(about_the_cases) if report.ok else about_the_cases),
        *notes.about_the_run(report),
    ):
        _line(console, line)
    if not is_replay:
        _line(console, text.conclusion(report), style)


def as_text(report: Report) -> str:
    file = io.StringIO()
    show(report, new_console(file=file, color_system=None))
    return file.getvalue()
