"""What a patcher finds in a model, and what `patch` reports."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn


class Finding(NamedTuple):
    """One module of a patcher's kind."""

    module: str  # its qualified name
    note: str  # what it will run, or why it is left
    apply: Callable[[], None] | None = None  # makes the change, and may be called again; None if the module is left


# A patcher only looks. It changes nothing itself, so that a refusal leaves the model whole.
Patcher = Callable[[nn.Module], Iterable[Finding]]


@dataclass(frozen=True)
class PatchReport:
    """Both by the modules' qualified names."""

    replaced: dict[str, str]  # what each one runs now
    left: dict[str, str]  # why each one is as it was

    def __str__(self) -> str:
        lines = []
        for verb, notes in (("Replaced", self.replaced), ("Left", self.left)):
            for note in dict.fromkeys(notes.values()):
                first, *others = (name or "the model" for name in notes if notes[name] == note)
                lines.append(f"{verb} {first}{f' and {len(others)} more' if others else ''}: {note}")
        return "\n".join(lines)
