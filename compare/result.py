"""A report: the rows of a run, its verdict, and its JSON form."""

import dataclasses
import json
import math
import typing
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .errors import BadInput
from .files import write_atomically
from .row import Kind, Row
from .run_info import RunInfo
from .stored import check_fields

SCHEMA = 1
_DERIVED = ("schema", "ok", "partial", "counts")
_STORED_FIELDS = {"ops": list[str], "rows": list[Any], "seconds": float, "interrupted": bool}
_ERROR_MAP = {"axes": list[str], "extents": list[int], "values": list[list[float | None]]}
_ASKED_FOR = ("batch_invariance", "row_invariance")  # A run has these checks only if they are what it is for.
_SHORT, _FAR = 4, 16  # Beside 1, a length this short is trivial if the kernel refuses one so many times as long.
# Before rows had a kind, that of a mutant was the start of its reason.
_OLD_MUTANTS = {
    "survived": Kind.SURVIVED,
    "equivalent": Kind.EQUIVALENT,
    "Within rounding": Kind.WITHIN_ROUNDING,
    "invalid": Kind.INVALID,
}


@dataclass(frozen=True)
class Table:
    """A table of evidence. With `curve`, the other columns can be drawn against the first."""

    title: str
    columns: list[str]
    rows: list[list[Any]]
    curve: bool = False

    def __post_init__(self) -> None:
        self.rows[:] = [[finite(x) if isinstance(x, float) else x for x in row] for row in self.rows]


def finite(x: float) -> float | None:
    """JSON has no NaN or infinity, so a report has None for those."""
    return x if math.isfinite(x) else None


def fold(numbers: Iterable[int]) -> str:
    """Write whole numbers with their runs as ranges: [3, 17, 18, 19] becomes "3, 17-19"."""
    runs: list[list[int]] = []
    for n in sorted(set(numbers)):
        if runs and runs[-1][1] == n - 1:
            runs[-1][1] = n
        else:
            runs.append([n, n])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def by_case(rows: Iterable[Row]) -> dict[tuple[str, str], list[Row]]:
    cases: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        cases.setdefault((row.op, row.case), []).append(row)
    return cases


def held_to_own_backward(rows: list[Row]) -> list[Row]:
    """A kernel may have no backward at all. One that has it in some cases, and silently not in others, fails those."""
    with_gradients = {row.op for row in rows if row.shows_a_backward}
    more = ". In other cases it does give gradients."
    return [
        dataclasses.replace(row, status="fail", reason=row.reason + more)
        if row.lacks_a_backward and row.op in with_gradients
        else row
        for row in rows
    ]


def trivial_axes(rows: Iterable[Row]) -> dict[str, int]:
    """The axes on which one op's kernel took only a trivial length and refused real ones, with the longest it took."""
    judged: dict[str, int] = {}
    refused: dict[str, int] = {}
    for row in rows:
        longest = judged if row.decides else refused
        for axis, length in (row.lengths or {}).items():
            longest[axis] = max(length, longest.get(axis, 0))
    return {
        axis: length
        for axis, length in judged.items()
        if (length <= 1 < refused.get(axis, 0)) or (1 < length <= _SHORT and refused.get(axis, 0) >= _FAR * length)
    }


def _seldom_judged(rows: list[Row]) -> list[tuple[str, str]]:
    """Each op and parameter whose update is, in every dtype, too noisy in at least half of the cases.

    A few cases may be sharp only because the preconditioner has no effect in them, as it may have none on a vector.
    """
    balances: dict[tuple[str, str], Counter[str | None]] = {}
    for row in rows:
        if row.check == "trajectory" and (row.decides or row.kind is Kind.TOO_NOISY):
            balances.setdefault((row.op, row.tensor), Counter())[row.dtype] += 1 if row.decides else -1
    return [key for key, by_dtype in balances.items() if max(by_dtype.values()) <= 0]


class Coverage(NamedTuple):
    cases: int
    judged: int  # those in which some result was shown to be right or wrong
    whole: int  # those of them that have no unjudged row


@dataclass
class Report:
    """The rows of a run, and its verdict. `verify` and `replay_dump` return one, and `load` reads a saved one.

    Args:
        ops: Every op that was asked for, with or without rows.
        rows: A `Row` for each check of each tensor in each case.
        run: What was asked for, where it ran, and what else came of it, such as a replay's `diagnosis`.
        seconds: How long it took.
        interrupted: Whether it was stopped before its end.

    Example:
        >>> report = compare.verify("matmul", lambda a, b: 2 * a @ b, pattern="usual-fp32")
        >>> report.exit_status, report.failures[0].tensor
        (1, 'y')
    """

    ops: list[str]
    rows: list[Row] = field(default_factory=list)
    run: RunInfo = field(default_factory=RunInfo)
    seconds: float = 0.0
    interrupted: bool = False

    def counts(self, op: str | None = None) -> Counter[str]:
        """How many rows have each status, in one op or in all."""
        return Counter(row.status for row in self.rows if op in (None, row.op))

    @property
    def failures(self) -> list[Row]:
        """The rows that failed."""
        return [row for row in self.rows if row.status == "fail"]

    @property
    def first_bad(self) -> str | None:
        """The qualified name of a model's first module that failed, or None. The model's own name is ""."""
        return self.run.get("first_bad")

    @property
    def tables(self) -> list[Table]:
        """The evidence, each with a `title`, `columns` and `rows`."""
        return [Table(**table) for table in self.run.get("evidence", [])]

    @property
    def unjudged(self) -> list[str]:
        """The ops of which no result was shown to be right or wrong, or only at a trivial size."""
        judged = {row.op for row in self.rows if row.decides}
        judged = {op for op in judged if not trivial_axes(row for row in self.rows if row.op == op)}
        return [op for op in self.ops if op not in judged]

    @property
    def never_judged(self) -> dict[str, list[str]]:
        """By op: the results that are inconclusive in every case, and the parameters' updates that are in most.

        So is a check of invariance that no case could judge. One part of a split run cannot tell.
        """
        about_results = [row for row in self.rows if row.is_about_a_result and not self.run.get("shard")]
        judged = {(row.op, row.result) for row in about_results if row.decides}
        found: dict[str, list[str]] = {}
        for op, result in dict.fromkeys((row.op, row.result) for row in about_results if row.kind is Kind.TOO_NOISY):
            if (op, result) not in judged:
                found.setdefault(op, []).append(result)
        for check in _ASKED_FOR:
            rows = [row for row in self.rows if row.check == check and not self.run.get("shard")]
            decided = {row.op for row in rows if row.status in ("pass", "fail")}
            for op in dict.fromkeys(row.op for row in rows if row.unjudged and row.op not in decided):
                found.setdefault(op, []).append(check)
        for op, update in _seldom_judged(about_results):
            if (op, "update") in judged:
                found.setdefault(op, []).append(update)
        return found

    def coverage(self, op: str | None = None) -> Coverage:
        cases = by_case(row for row in self.rows if op in (None, row.op)).values()
        judged = [rows for rows in cases if any(row.decides for row in rows)]
        return Coverage(len(cases), len(judged), sum(not any(row.unjudged for row in rows) for rows in judged))

    @property
    def partial(self) -> bool:
        """Whether some rows were judged, and others could not be."""
        return any(row.decides for row in self.rows) and any(row.unjudged for row in self.rows)

    @property
    def exit_status(self) -> int:
        """The command's: 0 for a pass, 1 if a row failed, and 3 if there is no verdict."""
        if self.failures or self.run.get("diagnosis", "ok") != "ok":
            return 1
        # A shard may get no case, as long as the run that it is a part of has some.
        empty = not (self.ops or (self.run.get("shard") and self.run.get("expected", True)))
        cut_short = self.interrupted or any(row.is_trouble for row in self.rows)
        lacks_a_verdict = self.unjudged or self.never_judged or empty or cut_short
        return 3 if lacks_a_verdict or (self.run.get("strict") and self.partial) else 0

    @property
    def ok(self) -> bool:
        """Whether the exit status is 0."""
        return self.exit_status == 0

    def add_table(self, table: Table) -> None:
        self.run["evidence"] = [*self.run.get("evidence", []), dataclasses.asdict(table)]

    def to_json(self) -> dict[str, Any]:
        head = {"schema": SCHEMA, "ok": self.ok, **({"partial": True} if self.partial else {})}
        tail = {"seconds": self.seconds, "interrupted": self.interrupted, "ops": self.ops}
        return {**head, "counts": dict(self.counts()), **self.run, **tail, "rows": [row.to_json() for row in self.rows]}

    def as_json(self) -> str:
        return json.dumps(self.to_json(), indent=1, allow_nan=False) + "\n"

    def save(self, path: str | Path) -> None:
        """Write the JSON report to this file."""
        write_atomically(path, self.as_json())

    @classmethod
    def load(cls, path: str | Path) -> "Report":
        """Read a JSON report of this or any earlier release. A file that is not one raises a ValueError."""
        try:
            data = json.loads(Path(path).read_bytes(), parse_constant=lambda name: None)
            check_fields("", data, {"schema": int})
            if data["schema"] > SCHEMA:
                raise BadInput(
                    f"{path}: expected report schema {SCHEMA} or older, got {data['schema']}. Upgrade kerntwin."
                )
            check_fields("", data, typing.get_type_hints(RunInfo) | _STORED_FIELDS)
            for i, table in enumerate(data.get("evidence", [])):
                check_fields(f"table {i}: ", table, typing.get_type_hints(Table))
                Table(**table)
            hints = typing.get_type_hints(Row)
            rows = [_stored_row(f"row {i}: ", row, hints) for i, row in enumerate(data.pop("rows"))]
            ops, seconds, interrupted = (data.pop(name) for name in ("ops", "seconds", "interrupted"))
        except OSError as error:
            raise BadInput(f"{path}: {error.strerror}") from error
        except BadInput:
            raise
        except (ValueError, KeyError, TypeError) as error:
            what = f"it has no {error}" if isinstance(error, KeyError) else error
            raise BadInput(f"{path}: not a kerntwin JSON report ({what})") from error
        run = typing.cast(RunInfo, {name: x for name, x in data.items() if name not in _DERIVED})
        return cls(ops, rows, run, seconds, interrupted)


def _stored_row(where: str, fields: Any, hints: dict[str, Any]) -> Row:
    check_fields(where, fields, hints)
    check_fields(f"{where}error_map: ", fields.get("error_map") or {}, _ERROR_MAP)
    row = Row(**fields)
    if row.kind is None and row.check == "mutant":
        kind = next((kind for start, kind in _OLD_MUTANTS.items() if row.reason.startswith(start)), None)
    else:
        kind = row.kind and Kind(row.kind)
    return dataclasses.replace(row, kind=kind)
