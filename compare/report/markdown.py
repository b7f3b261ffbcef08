"""The report as Markdown, for a pull request."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from ..result import Report, by_case
from . import digest

_CASES_SHOWN, _ROWS_SHOWN = 20, 12  # A comment has a size limit.


def _text(x: Any) -> str:
    """What Markdown or HTML could act on becomes an entity. A zero-width space breaks links and mentions."""
    safe = "".join(f"&#{ord(c)};" if c in "\\`*[]<>|&~$#" else c for c in digest.plain(digest.cell(x)))
    safe = re.sub(r"(?<![^\W_])_|_(?![^\W_])", "&#95;", safe)  # Within a word, an underscore does nothing.
    return safe.replace("@", "@&#8203;").replace("://", ":&#8203;//").replace("www.", "www&#8203;.")


def _table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[str]:
    lines = [columns, *rows]
    head, *body = ("| " + " | ".join(map(_text, line)) + " |" for line in lines)
    return [head, "|---" * len(columns) + "|", *body, ""]


def as_markdown(report: Report) -> str:
    lines = [f"### kerntwin: {_text(digest.conclusion(report))}", "", _text(digest.conditions(report)), ""]
    if report.rows:
        lines += _table(digest.SUMMARY_COLUMNS, map(digest.summary_cells, digest.summaries(report)))
    cases = list(by_case(report.failures).items())
    for (op, case), rows in cases[:_CASES_SHOWN]:
        lines += [f"#### {_text(digest.case_title(op, case, rows))}", ""]
        lines += [f"- {_text(digest.detail(row))}" for row in rows[:_ROWS_SHOWN]]
        lines += ["", "Repeat it with:", "", f"    {digest.plain(rows[0].repeat)}", ""] if rows[0].repeat else [""]
    if len(cases) > _CASES_SHOWN:
        lines += [f"And {len(cases) - _CASES_SHOWN} more failed cases.", ""]
    for table in report.tables:
        lines += [f"#### {_text(table.title)}", "", *(_table(table.columns, table.rows[:16]) if table.rows else [])]
    lines += [f"- {_text(note)}" for note in digest.notes(report)]
    return "\n".join(lines) + "\n"
