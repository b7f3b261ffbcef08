"""What a patcher finds in a model, and what `patch` reports."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn


class Finding(NamedTuple):
    """One layer of a patcher's kind."""

    module: str  # its qualified name
    note: str  # what it will run, or why it is left
    apply: Callable[[], None] | None = None  # makes the change, and may be called again; None if the layer is left


# A patcher only looks. It changes nothing itself, so that a refusal leaves the model whole.
Patcher = Callable[[nn.Module], Iterable[Finding]]


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did. Printed, it has one line for all the layers that share a note.

    Attributes:
        replaced: by each replaced module's qualified name, what it runs now.
        left: by the name of each MoE or linear attention layer that is as it was, the reason.

    Example:
        >>> torch_impl.patch(model).left
        {'model.layers.1.mlp.experts': 'its activation is ReLU, not SiLU'}
    """

    replaced: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        lines = []
        for verb, notes in (("Replaced", self.replaced), ("Left", self.left)):
            for note in dict.fromkeys(notes.values()):
                first, *others = (name or "the model" for name in notes if notes[name] == note)
                more = f" and {len(others)} more" if others else ""
                lines.append(f"{verb} {first}{more}: {note}")
        return "\n".join(lines)
