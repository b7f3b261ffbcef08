"""Joining the reports of a run that was split with `--shard`."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import BadInput
from ..result import Report, fold

_SAME = ("asked", "suite", "seed", "pattern", "kernel", "commit")  # Otherwise the shards split different lists.


def merge(paths: Sequence[Path]) -> Report:
    reports = [Report.load(path) for path in paths]
    seen: dict[int, Path] = {}
    for path, report in zip(paths, reports, strict=True):
        if not report.run.get("shard"):
            raise BadInput(f"{path}: expected the report of a run with --shard")
        index, count = report.run["shard"]
        first = reports[0].run
        differing = [(name, report.run.get(name), first.get(name)) for name in _SAME] + [
            ("shard count", count, first["shard"][1])
        ]
        for name, its, expected in differing:
            if its != expected:
                raise BadInput(f"{path}: its {name} is {its!r}, but that of {paths[0]} is {expected!r}")
        if index in seen:
            raise BadInput(f"{path}: shard {index}/{count} is in {seen[index]} already")
        seen[index] = path
    if missing := set(range(1, count + 1)) - set(seen):
        raise BadInput(f"missing shard{'s' * (len(missing) > 1)} {fold(missing)} of {count}")

    run = reports[0].run | {"shard": None, "shards": [report.run for report in reports]}
    run["device_name"] = " and ".join(dict.fromkeys(report.run["device_name"] for report in reports))
    if any(report.run["device"] == "cpu" for report in reports):
        run["device"] = "cpu"  # The interpreter's limits then hold for the whole.
    ops = [op for op in first["asked"] if any(op in report.ops for report in reports)]
    rows = [row for op in ops for report in reports for row in report.rows if row.op == op]
    return Report(ops, rows, run, max(r.seconds for r in reports), any(r.interrupted for r in reports))
