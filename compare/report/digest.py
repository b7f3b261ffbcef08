"""What every view says about a report, as plain text."""

from collections.abc import Iterable
from typing import NamedTuple

from ..result import Report, Row, fold

INTERPRETER_LIMITS = (
    "No GPU was used. The interpreter checks the kernels' logic and rounding. It cannot show races, compiler faults, "
    "tensor-core arithmetic, real sizes or speed: run `nox -s gpu_compare` before you merge a kernel."
)
SUMMARY_COLUMNS = ("op", "verdict", "cases", "rows", "failed", "unjudged", "rel. error", "budget used", "in")


def plain(text: object) -> str:
    """Someone else's text, with control characters made visible so that they cannot act."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def number(x: float | None) -> str:
    return "-" if x is None else f"{x:.1e}"


def percent(x: float | None) -> str:
    return "-" if x is None else f"{x:.0%}" if x < 100 else f"{x:.1e}x"


def cell(x: object) -> str:
    return "-" if x is None else f"{x:.3g}" if isinstance(x, float) else str(x)


def tile(row: Row) -> str:
    return ", ".join(f"{axis} {a}" if a == b else f"{axis} {a}-{b}" for axis, (a, b) in (row.worst_tile or {}).items())


class Summary(NamedTuple):
    op: str
    verdict: str
    cases: int
    passed: int
    failed: int
    inconclusive: int
    unsupported: int
    worst: Row | None  # the row that used most of its budget


def summaries(report: Report) -> list[Summary]:
    lines = []
    for op in report.ops:
        rows, n = [row for row in report.rows if row.op == op], report.counts(op)
        verdict = "FAIL" if n["fail"] else "NOT JUDGED" if op in report.unjudged else "pass"
        measured = [row for row in rows if row.budget_used is not None and (row.status == "fail" or not n["fail"])]
        worst = max(measured, key=lambda row: row.budget_used or 0, default=None)
        cases = len({row.case for row in rows})
        lines.append(Summary(op, verdict, cases, n["pass"], n["fail"], n["inconclusive"], n["unsupported"], worst))
    return lines


def summary_cells(s: Summary) -> list[str]:
    unjudged, worst = s.inconclusive + s.unsupported, ["-", "-", ""]
    if s.worst:
        worst = [
            number(s.worst.relative_error),
            percent(s.worst.budget_used),
            plain(f"{s.worst.case}, {s.worst.tensor}"),
        ]
    return [plain(s.op), s.verdict, *map(str, (s.cases, s.passed + s.failed + unjudged, s.failed, unjudged)), *worst]


def by_case(rows: Iterable[Row]) -> dict[tuple[str, str], list[Row]]:
    cases: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        cases.setdefault((row.op, row.case), []).append(row)
    return cases


def headline(failures: list[Row]) -> str:
    """Where a case first goes wrong, such as "experts 17-24, first at gate"."""
    staged = [row for row in failures if row.stage]
    steps = [row.step for row in failures if row.step is not None]
    groups = next((row.groups for row in [*staged, *failures] if row.groups), None) or {}
    parts = [f"{name}{'s' if len(found) > 1 else ''} {fold(found)}" for name, found in groups.items()]
    parts += [f"first at {staged[0].stage}"] if staged else [f"first bad step {min(steps)}"] if steps else []
    return ", ".join(parts)


def case_title(op: str, case: str, failures: list[Row]) -> str:
    return plain(f"FAIL {op} {case}" + (f": {where}" if (where := headline(failures)) else ""))


def detail(row: Row) -> str:
    """One row in a line."""
    parts = [row.reason] if row.reason else []
    if row.max_error is not None:
        parts.append(f"relative error {number(row.relative_error)}, max error {number(row.max_error)}")
    if row.budget_used is not None:
        parts.append(f"{percent(row.budget_used)} of the budget")
    if row.worst_tile:
        parts.append(f"worst at {tile(row)}")
    label = " ".join(filter(None, (f"stage {row.stage}" if row.stage else row.check, row.tensor)))
    return plain(f"{label}: {'; '.join(parts)}")


def notes(report: Report) -> list[str]:
    """What a reader must know beside the failures: rows that were not judged, passes with a caveat, and measures."""
    found: dict[tuple[str, str], list[str]] = {}
    measures: dict[tuple[str, str], Row] = {}
    for row in report.rows:
        if row.status in ("inconclusive", "unsupported"):
            found.setdefault((row.op, f"{row.status}: {row.reason}"), []).append(row.case)
        elif (
            row.status == "pass"
            and row.reason
            and row.budget_used is not None
            and row.check in ("determinism", "trajectory")
        ):
            found.setdefault((row.op, row.reason), []).append(row.case)
        elif row.check == "measure" and row.value is not None:
            best = measures.setdefault((row.op, row.tensor), row)
            measures[row.op, row.tensor] = row if row.value > (best.value or 0) else best
    lines = []
    for (op, what), cases in found.items():
        first, *others = dict.fromkeys(cases)
        lines.append(f"{op}: {what} ({first}{f' and {len(others)} more' if others else ''})")
    lines += [f"{op}: largest {name} {number(row.value)} ({row.case})" for (op, name), row in measures.items()]
    if shards := sum(row.check == "shards" and row.status == "pass" for row in report.rows):
        lines.append(f"partition check: {shards} shards are bit-equal to their slices")
    lines += report.run.get("notes", [])
    return [plain(line) for line in lines] + [INTERPRETER_LIMITS] * (
        report.run.get("device") == "cpu" and bool(report.rows)
    )


def conditions(report: Report) -> str:
    run = report.run
    versions = ", ".join(
        f"{name} {run['versions'][name]}" for name in ("torch", "triton", "jax") if name in run.get("versions", {})
    )
    parts = [f"{run['suite']} suite" if run.get("suite") else "", f"seed {run['seed']}" if "seed" in run else ""]
    return plain(" | ".join(filter(None, [", ".join(filter(None, parts)), run.get("device_name"), versions])))


def conclusion(report: Report) -> str:
    if "diagnosis" in report.run:
        return plain(f"{report.run['diagnosis']}: {report.run['sentence']}")
    n = report.counts()
    word = "INTERRUPTED" if report.interrupted else {0: "PASS", 1: "FAIL", 3: "NOT JUDGED"}[report.exit_status]
    counts = (
        f"{n['pass']} rows passed, {n['fail']} failed, {n['inconclusive']} inconclusive, {n['unsupported']} unsupported"
    )
    return f"{word}: {counts if report.rows else 'no case was selected'}, in {report.seconds:.0f} s"
