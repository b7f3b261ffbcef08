"""What the tasks of `run`, `alarms` and `bench` have in common: one case of a named op."""

import dataclasses
import functools
import re
import shlex
from collections.abc import Hashable
from dataclasses import dataclass

from ..declare import Case, Op
from ..ops.selection import find_op
from ..row import Row
from ..workers.task import Mesh

Pins = tuple[tuple[str, str], ...]


@functools.lru_cache(1)
def as_asked(spec: str, kernel: str | None, where: Pins, forward_only: bool, ranks: int | None = 0) -> Op:
    """A worker keeps the op from case to case, and with it what it has learnt of the kernel's refusals.

    `ranks` is that of `Op.on_ranks`, or 0 to leave the cases as they are declared.
    """
    op = find_op(spec, kernel).where(dict(where))
    op = op if ranks == 0 else op.on_ranks(ranks)
    return op.forward_only() if forward_only else op


@functools.cache
def _family(op: str, case: str) -> tuple[str, str]:
    return op, re.sub(r"-(bf16|fp16|fp32|tf32)\b.*", "", case)


@dataclass(frozen=True)
class CaseTask:
    spec: str  # the op, as the command line named it
    kernel: str | None
    op: str
    case: str
    gpu_gib: float
    device: str
    seed: int
    command: tuple[str, ...]  # the subcommand, and its options that repeating this case needs too
    effort: int = dataclasses.field(default=0, kw_only=True)
    team: Mesh = dataclasses.field(default=(), kw_only=True)

    @property
    def family(self) -> Hashable:
        """Cases whose names differ only from the dtype on have the same shapes, and share most of their compiling."""
        return _family(self.op, self.case)

    def load(self) -> Op:
        return find_op(self.spec, self.kernel)

    def case_of(self, op: Op) -> Case:
        case = op.case(self.case)
        assert case is not None
        return case

    def finish(self, rows: list[Row]) -> list[Row]:
        kernel = ["--kernel", self.kernel] if self.kernel else []
        name, *options = self.command
        repeat = shlex.join(["kerntwin", name, self.spec, *kernel, *options, "--seed", str(self.seed), "-k", self.case])
        return [dataclasses.replace(row, repeat=repeat) for row in rows]

    def label(self) -> str:
        return f"{self.op} {self.case}"
