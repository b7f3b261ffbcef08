"""Joining the reports of a run that was split with `--shard`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import BadInput
from ..result import Report, fold, held_to_own_backward
from ..run_info import RunInfo

# If these differed, the parts would split different lists, or judge different code.
_SAME = (
    "asked",
    "suite",
    "seed",
    "pattern",
    "kernel",
    "forward_only",
    "precision",
    "where",
    "ranks",
    "commit",
    "expected",
)


def _identity(run: RunInfo) -> Iterator[tuple[str, object]]:
    """All that must be equal in the parts of one run, each with what an error calls it."""
    yield from ((name, run.get(name)) for name in _SAME)
    yield "shard count", (run["shard"] or [])[1]
    versions = run.get("versions", {})
    yield "list of libraries", sorted(versions)
    yield from ((f"version of {name}", versions[name]) for name in sorted(versions))
    yield "source (a hash of the kernel's files and the uncommitted changes)", run.get("source")


def _check_one_run(paths: Sequence[Path], reports: Sequence[Report]) -> None:
    seen: dict[int, Path] = {}
    for path, report in zip(paths, reports, strict=True):
        part = report.run.get("shard") or []
        has_started = {"asked", "device", "device_name"} <= set(report.run)
        if not (len(part) == 2 and 1 <= part[0] <= part[1] and has_started):
            raise BadInput(f"{path}: expected the report of a run with --shard that got as far as its cases")
        for (name, its), (_, expected) in zip(_identity(report.run), _identity(reports[0].run), strict=True):
            if its != expected:
                raise BadInput(f"{path}: its {name} is {its!r}, but that of {paths[0]} is {expected!r}")
        index, count = part
        if index in seen:
            raise BadInput(f"{path}: shard {index}/{count} is in {seen[index]} already")
        seen[index] = path
    if missing := set(range(1, count + 1)) - set(seen):
        raise BadInput(f"missing {'shards' if len(missing) > 1 else 'shard'} {fold(missing)} of {count}")


def _expected_ops(run: RunInfo) -> list[str]:
    """The ops that the whole run covers."""
    if "expected" in run:
        return run["expected"]
    # The first reports of schema 1 do not say. A pattern may have left out any op but the only one that was named.
    return run["asked"] if len(run["asked"]) == 1 or not run.get("pattern") else []


def merge(paths: Sequence[Path], strict: bool) -> Report:
    """One report from those of all the parts. It raises `BadInput` if one is missing, or is of another run."""
    reports = [Report.load(path) for path in paths]
    _check_one_run(paths, reports)
    parts = [report.run for report in reports]
    ops = list(dict.fromkeys([*_expected_ops(parts[0]), *(op for report in reports for op in report.ops)]))
    run = parts[0].copy()
    run["shard"], run["shards"] = None, [dict(part) for part in parts]
    run["strict"] = strict or any(part.get("strict") for part in parts)
    run["device_name"] = " and ".join(dict.fromkeys(part["device_name"] for part in parts))
    run["notes"] = [note for part in parts for note in part.get("notes", [])]
    if any(part["device"] == "cpu" for part in parts):
        run["device"] = "cpu"  # The interpreter's limits then hold for the whole.
    run["durations"] = {
        op: {case: seconds for part in parts for case, seconds in part.get("durations", {}).get(op, {}).items()}
        for op in ops
    }
    rows = held_to_own_backward([row for op in ops for report in reports for row in report.rows if row.op == op])
    seconds, interrupted = max(report.seconds for report in reports), any(report.interrupted for report in reports)
    return Report(ops, rows, run, seconds, interrupted)
