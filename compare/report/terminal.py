"""The report in a terminal: one line per op, then detail only for what failed."""

import contextlib
import io
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from ..result import Report
from . import digest

_ROWS_SHOWN = 8
_COLOURS = {"pass": "green", "FAIL": "bold red", "NOT JUDGED": "yellow"}


def new_console(**options: object) -> Console:
    """Markup is off everywhere: names and messages come from users."""
    console = Console(markup=False, emoji=False, highlight=False, **options)  # type: ignore[arg-type]
    if not console.is_terminal:
        console.width = max(console.width, 160)
    return console


def show(report: Report, console: Console) -> None:
    def line(text: str, style: str = "") -> None:
        console.print(Text(text, style), soft_wrap=True)

    line(digest.conditions(report), "dim")
    table = Table(box=None, pad_edge=False)
    for title in ("op", "verdict", "cases", "rows", "failed", "unjudged", "rel. error", "budget used", "in"):
        table.add_column(title, justify="left" if title in ("op", "verdict", "in") else "right", overflow="fold")
    for s in digest.summaries(report):
        unjudged, worst = s.inconclusive + s.unsupported, ["-", "-", ""]
        if s.worst:
            where = digest.plain(f"{s.worst.case}, {s.worst.tensor}")
            worst = [digest.number(s.worst.relative_error), digest.percent(s.worst.budget_used), where]
        counts = map(str, (s.cases, s.passed + s.failed + unjudged, s.failed, unjudged))
        table.add_row(digest.plain(s.op), Text(s.verdict, _COLOURS[s.verdict]), *counts, *worst)
    console.print(table)

    for (op, case), rows in digest.by_case(report.failures).items():
        headline = digest.headline(rows)
        line("\n" + digest.plain(f"FAIL {op} {case}" + (f": {headline}" if headline else "")), "bold red")
        first_stage = next((row for row in rows if row.stage), None)
        shown = rows[:_ROWS_SHOWN] + ([first_stage] if first_stage and first_stage not in rows[:_ROWS_SHOWN] else [])
        for row in shown:
            line(f"  {digest.detail(row)}")
        if len(rows) > len(shown):
            line(f"  and {len(rows) - len(shown)} more failed rows, which --json lists")
        if rows[0].repeat:
            line(f"  repeat: {digest.plain(rows[0].repeat)}")
    line("")
    for note in digest.notes(report):
        line(note)
    if report.run.get("device") == "cpu":
        line(digest.INTERPRETER_LIMITS, "yellow")
    line(digest.conclusion(report), "bold green" if report.ok else "bold red")


def show_mutants(report: Report, console: Console) -> None:
    for row in report.rows:
        if row.status == "fail" or row.reason.startswith("equivalent"):
            console.print(digest.plain(f"{row.case}: {row.tensor}: {row.reason}"), soft_wrap=True)
    n = report.counts()
    invalid = sum(row.reason.startswith("invalid") for row in report.rows)
    console.print(
        f"{'INTERRUPTED: ' * report.interrupted}{len(report.rows)} of {report.run['mutants']} mutants tried in "
        f"{report.seconds:.0f} s: {n['pass']} caught, {n['fail']} survived, {n['info'] - invalid} known to be "
        f"equivalent, {invalid} did not run. Detection: {n['pass'] / max(1, n['pass'] + n['fail']):.1%}.",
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
