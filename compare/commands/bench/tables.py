"""From a benchmark run's rows to its tables."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ...result import Table, by_case
from ...row import Kind, Row

OURS = "ours"
TIME, MEMORY, FLOOR, FIRST_CALL, PEER_GATE = "time", "peak memory", "floor", "first call", "peer's gate"
HOST = "host time"
NEW_LENGTH, KNOWN_LENGTH, SLOWEST_LENGTH = "time at a new length", "time at a known length", "slowest new length"
LATE_COMPILES = "late compiles"
_COLUMNS = ["case", "ms", "x floor", "MiB", "peer", "peer's ms", "speed-up", "peer's MiB", "peer's gate"]


def only_verified(rows: Sequence[Row]) -> list[Row]:
    """Return the rows, without our figures for any case that did not pass the gate whole."""
    kept = []
    for of_case in by_case(rows).values():
        passed = any(row.decides for row in of_case) and all(row.status in ("pass", "info") for row in of_case)
        kept += [row for row in of_case if passed or row.tensor != OURS or row.status != "info"]
    return kept


def _best(rows: Sequence[Row], check: str, who: str, stage: str | None) -> Row | None:
    found = [row for row in rows if (row.check, row.tensor, row.stage) == (check, who, stage) and row.value is not None]
    return min(found, key=lambda row: row.value or 0, default=None)


def _with_setting(row: Row) -> str:
    return f"{row.tensor} ({row.reason})" if row.reason else row.tensor


def _lines(rows: Sequence[Row], floor: Row) -> Iterator[list[Any]]:
    """Yield one line for each peer, with its least time and its least memory over its settings."""

    def value(check: str, who: str) -> float | None:
        row = _best(rows, check, who, floor.stage)
        return None if row is None else row.value

    def mib(who: str) -> int | None:
        return None if (found := value(MEMORY, who)) is None else round(found)

    ms = value(TIME, OURS)
    ours = [
        floor.case,
        "not verified" if ms is None else ms,
        ms / floor.value if ms and floor.value else None,
        mib(OURS),
    ]
    peers = dict.fromkeys(
        row.tensor for row in rows if row.check == TIME and row.status == "info" and row.tensor != OURS
    )
    for peer in peers:
        if best := _best(rows, TIME, peer, floor.stage):
            gate = next((row.reason for row in rows if (row.check, row.tensor) == (PEER_GATE, peer)), "not verified")
            yield [*ours, _with_setting(best), best.value, ms and (best.value or 0) / ms, mib(peer), gate]
        else:
            why = next(row for row in rows if (row.check, row.tensor, row.value) == (TIME, peer, None))
            yield [*ours, peer, "absent" if why.kind is Kind.UNAVAILABLE else "failed", None, None, why.reason]
    if not peers:
        yield [*ours, *[None] * 5]


def _host_times(rows: Sequence[Row]) -> dict[tuple[str, str | None, str], list[float]]:
    times = defaultdict(list)
    for row in rows:
        if row.check == HOST and row.value is not None:
            times[row.op, row.stage, _with_setting(row)].append(row.value)
    return times


def _length_lines(rows: Sequence[Row]) -> Iterator[list[Any]]:
    values = {(row.op, row.case, row.stage, row.check): row.value for row in rows if row.value is not None}
    for (op, case, stage, check), new in values.items():
        if check == NEW_LENGTH:
            known, slowest, compiles = (
                values[op, case, stage, x] for x in (KNOWN_LENGTH, SLOWEST_LENGTH, LATE_COMPILES)
            )
            yield [op, case, stage, new, known, new / known, slowest, int(compiles)]


def tables(rows: Sequence[Row]) -> list[Table]:
    lines: dict[str, list[list[Any]]] = defaultdict(list)
    ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    for (op, _), of_case in by_case(rows).items():
        for floor in (row for row in of_case if row.check == FLOOR):
            for line in _lines(of_case, floor):
                lines[f"{op}, {floor.stage} (floor from {floor.reason})"].append(line)
                if line[6] is not None:
                    ratios[f"{op}, {floor.stage}", line[4].partition(" (")[0]].append(line[6])
    made = [Table(title, _COLUMNS, of_table) for title, of_table in lines.items()]
    if first := [
        [row.op, row.case, row.stage, row.value / 1e3] for row in rows if row.check == FIRST_CALL and row.value
    ]:
        made.append(Table("The first call, with an empty Triton cache", ["op", "case", "pass", "seconds"], first))
    if lengths := list(_length_lines(rows)):
        columns = ["op", "case", "pass", "new, ms", "known, ms", "ratio", "slowest new, ms", LATE_COMPILES]
        made.append(Table("Wall time when lengths change, median over the lengths", columns, lengths))
    if hosts := [[*key, statistics.median(x)] for key, x in _host_times(rows).items()]:
        made.append(Table("Host time to queue a call, median over the cases", ["op", "pass", "kernel", "ms"], hosts))
    if means := [[*key, len(x), statistics.geometric_mean(x), min(x)] for key, x in ratios.items()]:
        made.append(Table("Speed-up", ["work", "peer", "cases", "geometric mean", "least"], means))
    return made
