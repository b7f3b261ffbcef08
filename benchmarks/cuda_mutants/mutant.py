"""The single faults that can be planted in the CUDA kernels."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from compare.commands.mutate.mutant import Mutant, told_apart
from compare.row import Row
from torch_impl.kda.hopper import launch

from .cases import checks_by_file
from .isolation import first_bad_row

EXCUSES, MISSES = Path(__file__).with_name("equivalent.json"), Path(__file__).with_name("misses.json")
OPERAND = r"[\w.]+(?:\[\w+\])*(?![\w.(\[])"
# The rule's name, a pattern, and what takes its place
RULES = [
    ("flip a sign", r" \+ ", " - "),
    ("flip a sign", r" - ", " + "),
    ("flip a sign", r" \+= ", " -= "),
    ("flip a sign", r" -= ", " += "),
    ("shift a bound", r" < ", " <= "),
    ("shift a bound", r" <= ", " < "),
    ("shift a bound", r" > ", " >= "),
    ("shift a bound", r" >= ", " > "),
    ("flip a comparison", r" == ", " != "),
    ("flip a comparison", r" != ", " == "),
    ("drop a term or a scale", rf" [*+-] {OPERAND}", ""),
    ("drop a wait", r"sync_block\(\);", "sync_warp();"),
    ("drop a wait", r"finish_copies<\d>", "finish_copies<9>"),
    ("drop a wait", r"wait_for\(.*\);", ";"),
]


@dataclass(frozen=True, kw_only=True)
class CudaMutant(Mutant):
    file: str
    edit: tuple[str, str]  # the file up to the end of the line, before and after

    def first_bad_row(self) -> Row | None:
        return first_bad_row(checks_by_file(self.seed).get(self.file, []), self.edit)


def _changes(line: str) -> dict[str, str]:
    """From each mutated form of the line to the name of its rule."""
    code = "" if line.startswith(("#", "static_assert")) else line.split("//")[0]
    return {
        line[: match.start()] + replacement + line[match.end() :]: rule
        for rule, pattern, replacement in RULES
        for match in re.finditer(pattern, code)
    }


def _mutants_of(path: Path, seed: int) -> Iterator[CudaMutant]:
    lines, misses = path.read_text().split("\n"), json.loads(MISSES.read_text())
    changes = [(i, changed, rule) for i, line in enumerate(lines) for changed, rule in _changes(line).items()]
    names = told_apart([f"{path.name}: {changed.split('//')[0].strip()}" for _, changed, _ in changes])
    for name, (i, changed, rule) in zip(names, changes, strict=True):
        yield CudaMutant(
            op="kda_chunk",
            case=f"{path.name}:{i + 1}",
            name=name,
            rule=f"{rule}; {misses[name]}" if name in misses else rule,
            seed=seed,
            file=path.name,
            edit=("\n".join(lines[: i + 1]), "\n".join([*lines[:i], changed])),
        )


def find_cuda_mutants(seed: int, folder: Path = launch.FOLDER) -> list[CudaMutant]:
    return [mutant for path in sorted(folder.glob("*.cu*")) for mutant in _mutants_of(path, seed)]
