"""Joining the reports of a run that was split with `--shard`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import BadInput
from ..result import Report, fold, held_to_own_backward

# If these differed, the shards would split different lists, or judge different code.
_SAME = ("asked", "suite", "seed", "pattern", "kernel", "forward_only", "where", "ranks", "commit", "expected")


def _identity(run: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from ((name, run.get(name)) for name in _SAME)
    yield "shard count", run["shard"][1]
    versions = run.get("versions", {})
    yield "list of libraries", sorted(versions)
    yield from ((f"version of {name}", versions[name]) for name in sorted(versions))
    yield "source (a hash of the kernel's files and the uncommitted changes)", run.get("source")


def _check_one_run(paths: Sequence[Path], reports: Sequence[Report]) -> None:
    seen: dict[int, Path] = {}
    for path, report in zip(paths, reports, strict=True):
        shard = report.run.get("shard") or []
        if (
            len(shard) != 2
            or not 1 <= shard[0] <= shard[1]
            or not {"asked", "device", "device_name"} <= set(report.run)
        ):
            raise BadInput(f"{path}: expected the report of a run with --shard that got as far as its cases")
        for (name, its), (_, expected) in zip(_identity(report.run), _identity(reports[0].run), strict=True):
            if its != expected:
                raise BadInput(f"{path}: its {name} is {its!r}, but that of {paths[0]} is {expected!r}")
        index, count = shard
        if index in seen:
            raise BadInput(f"{path}: shard {index}/{count} is in {seen[index]} already")
        seen[index] = path
    if missing := set(range(1, count + 1)) - set(seen):
        raise BadInput(f"missing shard{'s' * (len(missing) > 1)} {fold(missing)} of {count}")


def merge(paths: Sequence[Path], strict: bool) -> Report:
    reports = [Report.load(path) for path in paths]
    _check_one_run(paths, reports)
    runs, first = [report.run for report in reports], reports[0].run
    run = first | {"shard": None, "shards": runs, "strict": strict or any(each.get("strict") for each in runs)}
    run["device_name"] = " and ".join(dict.fromkeys(each["device_name"] for each in runs))
    run["notes"] = [note for each in runs for note in each.get("notes", [])]
    if any(each["device"] == "cpu" for each in runs):
        run["device"] = "cpu"  # The interpreter's limits then hold for the whole.
    # An older shard does not say which ops the whole run covers. One op that was asked for was named, at least.
    expected = first.get("expected", first["asked"] if len(first["asked"]) == 1 or not first.get("pattern") else [])
    ops = list(dict.fromkeys([*expected, *(op for report in reports for op in report.ops)]))
    run["durations"] = {
        op: {case: x for each in runs for case, x in each.get("durations", {}).get(op, {}).items()} for op in ops
    }
    rows = held_to_own_backward([row for op in ops for report in reports for row in report.rows if row.op == op])
    return Report(ops, rows, run, max(r.seconds for r in reports), any(r.interrupted for r in reports))
