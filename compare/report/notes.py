"""What a reader must know beside the failures: what was not judged, passes with a caveat, and measures."""

from collections.abc import Iterable, Iterator

from ..result import Report, by_case, trivial_axes
from ..row import Kind, Row
from .coverage import refused_values
from .text import number, printable

_INTERPRETER_LIMITS = (
    "No GPU was used. The interpreter checks the kernels' logic and rounding. It cannot show races, compiler faults, "
    "tensor-core arithmetic, real sizes or speed: run on a GPU before you merge a kernel."
)
_CHECKS_WITH_CAVEATS = ("accuracy", "gradients", "determinism", "trajectory")
_LEVELS = {  # from the strictest to the widest
    "fused": "met the fused level",
    "fast_accum": "met the level of fast accumulation, which never promotes its sums of fp8",
    "chunked": "met the chunked level, whose errors add up over a chunk",
    "fp8": "met the fp8 level, which rounds the operands of each matmul to fp8",
    "eager": "met the eager level, which rounds after every step",
    "ring": "met the ring level, which also rounds a sum on every rank",
}
Remark = tuple[str, str, str]  # an op, one of its cases, and what there is to say of that


def _not_judged(report: Report) -> Iterator[Remark]:
    for row in report.rows:
        if row.unjudged:
            where = f", at {row.location}" if row.location else ""
            yield row.op, row.case, f"{row.status}: {row.reason}{where}"


def _caveats(report: Report) -> Iterator[Remark]:
    for row in report.rows:
        passed_with_a_reason = row.status == "pass" and row.reason and row.budget_used is not None
        if row.kind in (Kind.NO_RULE, Kind.NOT_VARIED, Kind.DECLINED) or (
            passed_with_a_reason and row.check in _CHECKS_WITH_CAVEATS
        ):
            yield row.op, row.case, row.reason


def _levels(report: Report) -> Iterator[Remark]:
    """The widest level that each passing case needed."""
    for (op, case), rows in by_case(report.rows).items():
        met = {row.precision for row in rows if row.status == "pass"}
        widest = next((level for level in reversed(_LEVELS) if level in met), None)
        if widest and all(row.status != "fail" for row in rows):
            yield op, case, _LEVELS[widest]


def _joined(remarks: Iterable[Remark]) -> Iterator[str]:
    """One line for all the cases of an op of which the same is said."""
    cases: dict[tuple[str, str], list[str]] = {}
    for op, case, remark in remarks:
        cases.setdefault((op, remark), []).append(case)
    for (op, remark), names in cases.items():
        first, *others = dict.fromkeys(names)
        yield f"{op}: {remark} ({first} and {len(others)} more)" if others else f"{op}: {remark} ({first})"


def _largest_measures(report: Report) -> Iterator[str]:
    measures: dict[tuple[str, str], list[Row]] = {}
    for row in report.rows:
        if row.check == "measure":
            measures.setdefault((row.op, row.tensor), []).append(row)
    for (op, name), rows in measures.items():
        row = max(rows, key=lambda row: (row.value is None, row.value or 0))
        yield f"{op}: largest {name} {'not finite' if row.value is None else number(row.value)} ({row.case})"


def _out_of_reach(report: Report) -> Iterator[str]:
    """What the cases could not reach of each op's kernel."""
    for op in report.ops:
        rows = [row for row in report.rows if row.op == op and row.lengths is not None]
        if trivial := trivial_axes(rows):
            lengths = ", ".join(f"{axis} up to {length}" for axis, length in trivial.items())
            yield (
                f"{op}: the kernel took only a trivial size ({lengths}), which says nothing of real ones. "
                "If it is meant for that size, pick such cases with --where or -k."
            )
        unset = [row.unset or [] for row in rows if row.decides]
        if unset and (never := [name for name in unset[0] if all(name in others for others in unset)]):
            names = ", ".join(f"`{name}`" for name in never)
            yield f"{op}: no case set the kernel's {names}, so only defaults were judged."


def _dtypes_that_raise(report: Report) -> Iterator[str]:
    """A kernel that guards its dtypes with `assert`, or in C++, fails many cases for one reason."""
    for op in report.ops:
        rows = [row for row in report.rows if row.op == op and row.check == "accuracy" and row.dtype]
        passed = sorted({str(row.dtype) for row in rows if row.status == "pass"})
        raised = {str(row.dtype) for row in rows if row.status == "fail" and row.kind is Kind.RAISED}
        if passed and (never := sorted(raised.difference(passed))):
            yield (
                f"{op}: the kernel raised in {' and '.join(never)}, and passed no case there. If it is not meant for "
                f"that, let it raise NotImplementedError, or pass --where dtype={passed[0]}."
            )


def about_the_cases(report: Report) -> list[str]:
    """The notes that come from the rows, the weightiest first. There can be many."""
    remarks = (*_not_judged(report), *_caveats(report), *(() if "modules" in report.run else _levels(report)))
    return [printable(line) for line in (*refused_values(report), *_joined(remarks), *_largest_measures(report))]


def _how_few(results: list[str]) -> str:
    return "too few cases" if results[0].endswith(".update") else "no case"


def about_the_run(report: Report) -> list[str]:
    """The notes that hold for the whole run. There are few."""
    lines = [
        f"{op}: {_how_few(results)} could judge {', '.join(results)}, so there is no verdict"
        for op, results in report.never_judged.items()
    ]
    lines += [*_out_of_reach(report), *_dtypes_that_raise(report)]
    if shards := sum(row.check == "shards" and row.status == "pass" for row in report.rows):
        lines.append(f"partition check: {shards} shards are bit-equal to their slices")
    if report.run.get("forward_only"):
        lines.append("No gradient was judged, since the run was forward only.")
    lines += report.run.get("notes", [])
    ends = [row for row in report.rows if row.check == "end" and row.status in ("pass", "info")]
    lines += [f"At the end{f', in {row.tensor}' if row.tensor else ''}: {row.reason}." for row in ends]
    if report.run.get("device") == "cpu" and report.rows and "modules" not in report.run:
        lines.append(_INTERPRETER_LIMITS)
    return [printable(line) for line in lines]


def all_notes(report: Report) -> list[str]:
    return [*about_the_cases(report), *about_the_run(report)]
