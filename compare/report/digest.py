"""What every view says about a report, as plain text."""

from collections import Counter
from typing import NamedTuple

from ..result import Coverage, Report, by_case, fold
from ..row import Kind, Row
from .coverage import coverage_lines

INTERPRETER_LIMITS = (
    "No GPU was used. The interpreter checks the kernels' logic and rounding. It cannot show races, compiler faults, "
    "tensor-core arithmetic, real sizes or speed: run `nox -s gpu_compare` before you merge a kernel."
)
_WITH_CAVEATS = ("accuracy", "gradients", "determinism", "trajectory")
_LEVELS = {
    "fused": "met the fused level",
    "chunked": "met the chunked level, whose errors add up over a chunk",
    "eager": "met the eager level, which rounds after every step",
    "ring": "met the ring level, which also rounds a sum on every rank",
}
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
    coverage: Coverage
    passed: int
    failed: int
    inconclusive: int
    unsupported: int
    worst: Row | None  # the row that used most of its budget


def summaries(report: Report) -> list[Summary]:
    lines = []
    for op in report.ops:
        rows, n = [row for row in report.rows if row.op == op], report.counts(op)
        passed = "partial" if any(row.unjudged for row in rows) else "pass"
        verdict = "FAIL" if n["fail"] else "NOT JUDGED" if op in report.unjudged else passed
        measured = [row for row in rows if row.worst_tile is not None and (row.status == "fail" or not n["fail"])]
        worst, cases = max(measured, key=lambda row: row.severity, default=None), report.coverage(op)
        lines.append(Summary(op, verdict, cases, n["pass"], n["fail"], n["inconclusive"], n["unsupported"], worst))
    return lines


def _shortened(case: str) -> str:
    """A generated case's name can be wider than the table."""
    return case if len(case) <= 56 else f"{case[:36]}...{case[-16:]}"


def summary_cells(s: Summary) -> list[str]:
    unjudged, worst = s.inconclusive + s.unsupported, ["-", "-", ""]
    if s.worst:
        worst = [
            number(s.worst.relative_error),
            percent(s.worst.budget_used),
            plain(f"{_shortened(s.worst.case)}, {s.worst.tensor}"),
        ]
    cases, judged, _ = s.coverage
    counted = cases if judged == cases else f"{judged} of {cases}"
    return [plain(s.op), s.verdict, *map(str, (counted, s.passed + s.failed + unjudged, s.failed, unjudged)), *worst]


def headline(failures: list[Row]) -> str:
    """Where a case first goes wrong, such as "experts 17-24, first at gate"."""
    staged = [row for row in failures if row.stage]
    first = min((row for row in failures if row.step is not None), key=lambda row: row.step or 0, default=None)
    groups = next((row.groups for row in [*staged, *failures] if row.groups), None) or {}
    parts = [f"{name}{'s' if len(found) > 1 else ''} {fold(found)}" for name, found in groups.items()]
    if staged:
        parts.append(f"first at {staged[0].stage}")
    elif first:
        parts.append(f"first bad step {first.step}, in {first.tensor}")
    return ", ".join(parts)


def case_title(op: str, case: str, failures: list[Row]) -> str:
    return plain(f"FAIL {op} {case}" + (f": {where}" if (where := headline(failures)) else ""))


def detail(row: Row) -> str:
    """One row in a line."""
    parts = [row.reason] if row.reason else []
    if row.location:
        parts.append(f"at {row.location}")
    if row.max_error is not None:
        parts.append(f"relative error {number(row.relative_error)}, max error {number(row.max_error)}")
    if row.budget_used is not None:
        parts.append(f"{percent(row.budget_used)} of the budget")
    if row.worst_tile:
        parts.append(f"worst at {tile(row)}")
    if row.explanation:
        parts.append(row.explanation)
    label = " ".join(filter(None, (f"stage {row.stage}" if row.stage else row.check, row.tensor)))
    return plain(f"{label}: {'; '.join(parts)}")


def notes(report: Report, with_coverage: bool = True) -> list[str]:
    """What a reader must know beside the failures: rows that were not judged, passes with a caveat, and measures."""
    found: dict[tuple[str, str], list[str]] = {}
    measures: dict[tuple[str, str], Row] = {}
    for row in report.rows:
        if row.unjudged:
            where = f", at {row.location}" if row.location else ""
            found.setdefault((row.op, f"{row.status}: {row.reason}{where}"), []).append(row.case)
        elif row.kind in (Kind.NO_RULE, Kind.NOT_VARIED) or (
            row.status == "pass" and row.reason and row.budget_used is not None and row.check in _WITH_CAVEATS
        ):
            found.setdefault((row.op, row.reason), []).append(row.case)
        elif row.check == "measure":
            best = measures.setdefault((row.op, row.tensor), row)
            measures[row.op, row.tensor] = max(best, row, key=lambda x: (x.value is None, x.value or 0))
    for (op, case), rows in by_case(report.rows).items():
        levels = {row.precision for row in rows if row.status == "pass"}
        if (level := next((x for x in reversed(_LEVELS) if x in levels), None)) and all(
            x.status != "fail" for x in rows
        ):
            found.setdefault((op, _LEVELS[level]), []).append(case)
    lines = []
    for (op, what), cases in found.items():
        first, *others = dict.fromkeys(cases)
        lines.append(f"{op}: {what} ({first}{f' and {len(others)} more' if others else ''})")
    for (op, name), row in measures.items():
        lines.append(f"{op}: largest {name} {'not finite' if row.value is None else number(row.value)} ({row.case})")
    if shards := sum(row.check == "shards" and row.status == "pass" for row in report.rows):
        lines.append(f"partition check: {shards} shards are bit-equal to their slices")
    lines += ["No gradient was judged, since the run was forward only."] * bool(report.run.get("forward_only"))
    lines += [*(coverage_lines(report) if with_coverage else ()), *report.run.get("notes", [])]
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


def coverage(report: Report, op: str | None = None) -> str:
    cases, judged, whole = report.coverage(op)
    return f"{judged} of {cases} cases were judged" + f", {judged - whole} of them only in part" * (whole < judged)


def mutants_missed(report: Report) -> list[str]:
    """A line for each mutant that was not caught, unless it did not even run."""
    missed = [row for row in report.rows if row.status != "pass" and row.kind is not Kind.INVALID]
    lines = [f"{row.case}: {row.tensor}: {row.reason}" for row in missed]
    return [plain(line) for line in (*lines, *report.run.get("notes", []))]


def _detection(report: Report) -> str:
    caught, n = report.counts()["pass"], Counter(row.kind for row in report.rows if row.status != "pass")
    missed = n[Kind.SURVIVED] + n[Kind.WITHIN_ROUNDING]
    return (
        f"{'INTERRUPTED: ' * report.interrupted}{len(report.rows)} of {report.run['mutants']} mutants tried in "
        f"{report.seconds:.0f} s: {caught} caught, {n[Kind.SURVIVED]} survived, {n[Kind.WITHIN_ROUNDING]} known to "
        f"stay within rounding, {n[Kind.EQUIVALENT]} known to be equivalent, {n[Kind.INVALID]} did not run, "
        f"{n[Kind.UNREACHED]} are on lines that no case runs, "
        f"{n[Kind.TIMED_OUT]} timed out, {n[Kind.CRASHED]} crashed their process, "
        f"{sum(row.is_trouble for row in report.rows)} broke the judge. "
        f"Detection: {caught / max(1, caught + missed):.1%}."
    )


def conclusion(report: Report) -> str:
    if "diagnosis" in report.run:
        return plain(f"{report.run['diagnosis']}: {report.run.get('sentence', '')}")
    if "mutants" in report.run:
        return _detection(report)
    n = report.counts()
    word = "INTERRUPTED" if report.interrupted else {0: "PASS", 1: "FAIL", 3: "NOT JUDGED"}[report.exit_status]
    if report.partial:
        word = f"{word}, partial ({coverage(report)})"
    counts = (
        f"{n['pass']} rows passed, {n['fail']} failed, {n['inconclusive']} inconclusive, {n['unsupported']} unsupported"
    )
    nothing = "no case was finished" if report.interrupted else "no case was selected"
    return f"{word}: {counts if report.rows else nothing}, in {report.seconds:.0f} s"
