"""The report in a terminal: one line per op, then detail only for what failed."""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from ..result import Report
from . import digest

_ROWS_SHOWN, _TABLE_ROWS_SHOWN = 8, 32
_COLOURS = {"pass": "green", "FAIL": "bold red", "NOT JUDGED": "yellow"}
SLIGHT = "Within rounding"  # starts the reason of a mutant that changes results, but by less than an honest kernel may


def new_console(**options: object) -> Console:
    """Markup is off everywhere: names and messages come from users."""
    console = Console(markup=False, emoji=False, highlight=False, **options)  # type: ignore[arg-type]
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

    style = "bold green" if report.ok else "bold red"
    if "diagnosis" in report.run:  # A replay opens with it.
        line(digest.conclusion(report) + "\n", style)
    line(digest.conditions(report), "dim")
    if report.rows or "diagnosis" not in report.run:
        table(digest.SUMMARY_COLUMNS, map(digest.summary_cells, digest.summaries(report)))
    for (op, case), rows in digest.by_case(report.failures).items():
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


def show_mutants(report: Report, console: Console) -> None:
    for row in report.rows:
        if row.status == "fail" or row.reason.startswith(("equivalent", SLIGHT)):
            console.print(digest.plain(f"{row.case}: {row.tensor}: {row.reason}"), soft_wrap=True)
    n = report.counts()
    slight, same, invalid = (
        sum(row.reason.startswith(kind) for row in report.rows) for kind in (SLIGHT, "equivalent", "invalid")
    )
    console.print(
        f"{'INTERRUPTED: ' * report.interrupted}{len(report.rows)} of {report.run['mutants']} mutants tried in "
        f"{report.seconds:.0f} s: {n['pass']} caught, {n['fail']} survived, {slight} known to stay within rounding, "
        f"{same} known to be equivalent, {invalid} did not run. "
        f"Detection: {n['pass'] / max(1, n['pass'] + n['fail'] + slight):.1%}.",
        soft_wrap=True,
    )


def as_text(report: Report) -> str:
    file = io.StringIO()
    show(report, new_console(file=file, color_system=None))
    return file.getvalue()


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """A function to call as each piece of work ends. A terminal gets a bar, and a log gets lines."""
    console = new_console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=total)

        def advance(what: str) -> None:
            bar.update(task, advance=1, description=digest.plain(what))
            if not console.is_terminal:
                done = bar.tasks[0]
                console.print(
                    f"[{done.completed:.0f}/{total}, {done.elapsed:.0f} s] {digest.plain(what)}", soft_wrap=True
                )

        yield advance
