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
from . import digest

_ROWS_SHOWN, _TABLE_ROWS_SHOWN = 8, 32
_COLOURS = {"pass": "green", "FAIL": "bold red", "NOT JUDGED": "yellow", "partial": "yellow"}


class _Stream:
    """stdout or stderr. What it cannot encode is escaped, and once it is closed or full, the run goes on without it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        encoding = self._stream.encoding or "utf-8"
        try:
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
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


def show(report: Report, console: Console) -> None:
    def line(text: str, style: str = "") -> None:
        console.print(Text(text, style), soft_wrap=True)

    def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        made = Table(box=None, pad_edge=False)
        for title in columns:
            made.add_column(Text(digest.plain(title)), overflow="fold")
        for row in rows:
            made.add_row(*(Text(digest.plain(text), _COLOURS.get(text, "")) for text in map(digest.cell, row)))
        console.print(made)

    style = "bold red" if not report.ok else "bold yellow" if report.partial else "bold green"
    if "mutants" in report.run:
        for text in digest.mutants_missed(report):
            line(text)
        return line(digest.conclusion(report), style)
    if "diagnosis" in report.run:  # A replay opens with it.
        line(digest.conclusion(report) + "\n", style)
    line(digest.conditions(report), "dim")
    if report.rows or (report.ops and "diagnosis" not in report.run):
        table(digest.SUMMARY_COLUMNS, map(digest.summary_cells, digest.summaries(report)))
    for (op, case), rows in by_case(report.failures).items():
        line("\n" + digest.case_title(op, case, rows), "bold red")
        first_stage = next((row for row in rows if row.stage), None)
        shown = rows[:_ROWS_SHOWN] + ([first_stage] if first_stage and first_stage not in rows[:_ROWS_SHOWN] else [])
        for row in shown:
            line(f"  {digest.detail(row)}")
        if len(rows) > len(shown):
            line(f"  and {len(rows) - len(shown)} more failed rows, which --json lists")
        if rows[0].repeat:
            line(f"  repeat: {digest.plain(rows[0].repeat)}")
    for evidence in report.tables:
        line("\n" + digest.plain(evidence.title), "bold")
        if evidence.rows:
            table(evidence.columns, evidence.rows[:_TABLE_ROWS_SHOWN])
        if len(evidence.rows) > _TABLE_ROWS_SHOWN:
            line(f"and {len(evidence.rows) - _TABLE_ROWS_SHOWN} more rows, which --json and --html list", "dim")
    line("")
    for note in digest.notes(report):
        line(note)
    if "diagnosis" not in report.run:
        line(digest.conclusion(report), style)


def as_text(report: Report) -> str:
    file = io.StringIO()
    show(report, new_console(file=file, color_system=None))
    return file.getvalue()
