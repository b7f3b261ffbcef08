"""What the tasks of `run`, `search`, `alarms` and `bench` have in common: one case of a named op."""

import dataclasses
import functools
import re
import shlex
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass

from ..declare import BaseOp, Case
from ..row import Row
from ..workers.task import Mesh
from .request import RunRequest

# A worker keeps the op from case to case, and with it what it has learnt of the kernel's refusals.
_prepared = functools.lru_cache(1)(RunRequest.prepare)


@functools.cache
def _family(op: str, case: str) -> tuple[str, str]:
    return op, re.sub(r"-(bf16|fp16|fp32|tf32)\b.*", "", case)


@dataclass(frozen=True)
class CaseTask:
    """One case of a request that names its op and kernel. `Task` describes the other fields."""

    request: RunRequest
    op: str
    case: str
    command: tuple[str, ...]  # The subcommand, and those of its options that repeating this case needs too.
    _: KW_ONLY
    gpu_gib: float = 0
    effort: int = 0
    team: Mesh = ()

    @property
    def family(self) -> Hashable:
        """Cases whose names differ only from the dtype on have the same shapes, and share most of their compiling."""
        return _family(self.op, self.case)

    def load(self) -> BaseOp:
        return _prepared(self.request)

    def case_of(self, op: BaseOp) -> Case:
        case = op.case(self.case)
        assert case is not None
        return case

    def finish(self, rows: list[Row]) -> list[Row]:
        request, (subcommand, *options) = self.request, self.command
        words = ["kerntwin", subcommand, str(request.op)]
        if request.kernel:
            words += ["--kernel", str(request.kernel)]
        repeat = shlex.join([*words, *options, "--seed", str(request.seed), "-k", self.case])
        return [dataclasses.replace(row, repeat=repeat) for row in rows]

    def label(self) -> str:
        return f"{self.op} {self.case}"
