"""The report as Markdown, for a pull request."""

import re
from collections.abc import Iterable, Sequence

from ..result import Report, by_case
from . import text
from .coverage import judged_values
from .notes import all_notes
from .sensitivity import by_result

_CASES_SHOWN, _ROWS_SHOWN, _TABLE_ROWS_SHOWN = 20, 12, 16  # A comment has a size limit.


def _escaped(x: object) -> str:
    """What Markdown or HTML could act on becomes an entity. A zero-width space breaks links and mentions."""
    safe = "".join(f"&#{ord(c)};" if c in "\\`*[]<>|&~$#" else c for c in text.printable(text.cell(x)))
    safe = re.sub(r"(?<![^\W_])_|_(?![^\W_])", "&#95;", safe)  # Within a word, an underscore does nothing.
    return safe.replace("@", "@&#8203;").replace("://", ":&#8203;//").replace("www.", "www&#8203;.")


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [columns, *rows]
    head, *body = ("| " + " | ".join(map(_escaped, line)) + " |" for line in lines)
    return [head, "|---" * len(columns) + "|", *body, ""]


def as_markdown(report: Report) -> str:
    lines = [f"### kerntwin: {_escaped(text.conclusion(report))}", "", _escaped(text.conditions(report)), ""]
    if report.rows:
        lines += _table(text.SUMMARY_COLUMNS, map(text.summary_cells, text.summaries(report)))
    cases = list(by_case(report.failures).items())
    for (op, case), rows in cases[:_CASES_SHOWN]:
        lines += [f"#### {_escaped(text.case_title(op, case, rows))}", ""]
        lines += [f"- {_escaped(text.detail(row))}" for row in rows[:_ROWS_SHOWN]]
        if rows[0].repeat:
            lines += ["", "Repeat it with:", "", f"    {text.printable(rows[0].repeat)}"]
        lines.append("")
    if len(cases) > _CASES_SHOWN:
        lines += [f"And {len(cases) - _CASES_SHOWN} more failed cases.", ""]
    if table := by_result(report):
        lines += [f"#### {table.title}", "", *_table(table.columns, table.rows)]
    for table in report.tables:
        lines += [f"#### {_escaped(table.title)}", ""]
        if table.rows:
            lines += _table(table.columns, table.rows[:_TABLE_ROWS_SHOWN])
    lines += [f"- {_escaped(note)}" for note in (*all_notes(report), *judged_values(report))]
    return "\n".join(lines) + "\n"
