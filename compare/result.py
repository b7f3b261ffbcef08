"""Rows and reports, as plain data, and their JSON form."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .errors import BadInput
from .files import write_atomically

SCHEMA = 1
Status = Literal["pass", "fail", "inconclusive", "unsupported", "info"]


@dataclass(frozen=True)
class Row:
    """One check of one tensor in one case. A figure that is not finite, or does not apply, is None."""

    op: str
    case: str
    check: str
    tensor: str
    status: Status
    reason: str = ""
    relative_error: float | None = None
    max_error: float | None = None
    relative_spread: float | None = None  # the relative error that rounding alone explains
    budget_used: float | None = None  # the larger share, of the whole tensor's budget and its worst tile's; 1 is all
    worst_tile: dict[str, list[int]] | None = None  # axis: [first, last]
    stage: str | None = None
    step: int | None = None
    value: float | None = None  # of an "info" row
    groups: dict[str, list[int]] | None = None  # such as {"expert": [17, 18]}: those that explain the failure
    curves: dict[str, list[float | None]] | None = None  # figures by step or by group
    error_map: dict[str, Any] | None = None  # the budget used, over two axes: {"axes", "extents", "values"}
    repeat: str = ""  # the command that runs this case again

    @property
    def decides(self) -> bool:
        """Whether it shows a result to be right or wrong. Leaving its inputs alone earns a kernel nothing."""
        return self.status == "fail" or (self.status == "pass" and self.check in _DECISIVE)


@dataclass(frozen=True)
class Table:
    """Evidence. With `curve`, the other columns can be drawn against the first."""

    title: str
    columns: list[str]
    rows: list[list[Any]]
    curve: bool = False

    def __post_init__(self) -> None:
        self.rows[:] = [[finite(x) if isinstance(x, float) else x for x in row] for row in self.rows]


def finite(x: float) -> float | None:
    return x if math.isfinite(x) else None


def fold(numbers: Iterable[int]) -> str:
    """[3, 17, 18, 19] as "3, 17-19"."""
    runs: list[list[int]] = []
    for n in sorted(set(numbers)):
        if runs and runs[-1][1] == n - 1:
            runs[-1][1] = n
        else:
            runs.append([n, n])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


@dataclass
class Report:
    ops: list[str]  # every op that was asked for, with or without rows
    rows: list[Row] = field(default_factory=list)
    run: dict[str, Any] = field(default_factory=dict)  # suite, seed, device, versions, commit, ...
    seconds: float = 0.0
    interrupted: bool = False

    def counts(self, op: str | None = None) -> Counter[str]:
        return Counter(row.status for row in self.rows if op in (None, row.op))

    @property
    def failures(self) -> list[Row]:
        return [row for row in self.rows if row.status == "fail"]

    @property
    def tables(self) -> list[Table]:
        return [Table(**table) for table in self.run.get("evidence", [])]

    @property
    def unjudged(self) -> list[str]:
        judged = {row.op for row in self.rows if row.decides}
        return [op for op in self.ops if op not in judged]

    @property
    def exit_status(self) -> int:
        if self.failures or self.run.get("diagnosis", "ok") != "ok":
            return 1
        return 3 if self.unjudged or self.interrupted or not (self.ops or self.run.get("shard")) else 0

    @property
    def ok(self) -> bool:
        return self.exit_status == 0

    def to_json(self) -> dict[str, Any]:
        head = {"schema": SCHEMA, "ok": self.ok, "counts": dict(self.counts()), **self.run}
        tail = {"seconds": self.seconds, "interrupted": self.interrupted, "ops": self.ops}
        return head | tail | {"rows": [dataclasses.asdict(row) for row in self.rows]}

    def as_json(self) -> str:
        return json.dumps(self.to_json(), indent=1, allow_nan=False) + "\n"

    def save(self, path: str | Path) -> None:
        write_atomically(path, self.as_json())

    @classmethod
    def load(cls, path: str | Path) -> "Report":
        try:
            data = json.loads(Path(path).read_bytes())
            if data["schema"] > SCHEMA:
                raise BadInput(
                    f"{path}: expected report schema {SCHEMA} or older, got {data['schema']}. Upgrade kerntwin."
                )
            rows = [Row(**row) for row in data.pop("rows")]
            ops, seconds, interrupted = (data.pop(name) for name in ("ops", "seconds", "interrupted"))
        except OSError as error:
            raise BadInput(f"{path}: {error.strerror}") from error
        except BadInput:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BadInput(f"{path}: not a kerntwin JSON report ({type(error).__name__}: {error})") from error
        run = {name: x for name, x in data.items() if name not in ("schema", "ok", "counts")}
        return cls(ops, rows, run, seconds, interrupted)


_DECISIVE = ("accuracy", "gradients", "trajectory", "convergence", "shards", "mutant", "recorded")
