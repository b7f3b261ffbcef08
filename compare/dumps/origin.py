"""What a dump from `capture` or `watch` says of the call that it holds."""

import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch.distributed

from ..errors import BadInput
from ..stored import check_fields

ORIGIN = "kerntwin_origin"
STATE, GRADIENTS = "module_state", "module_gradients"  # the entries with a module's own tensors, by name
Phase = Literal["forward", "backward", "step"]


def own_rank() -> int | None:
    """None if this process trains alone."""
    several = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if several and torch.distributed.get_world_size() > 1 else None


@dataclass
class Origin:
    """All of it is text for the report. Nothing is imported by these names."""

    phase: Phase
    code: str  # the name of the function or the class
    module: str | None = None  # its qualified name in the model, which is "" for the model itself
    step: int | None = None
    rank: int | None = field(default_factory=own_rank)
    positional: list[str] = field(default_factory=list)  # the entries that were passed by position
    keywords: list[str] = field(default_factory=list)  # and those passed by name
    differentiable: list[str] = field(default_factory=list)  # the paths of those that required a gradient
    outputs: list[str] = field(default_factory=list)  # the entry of each output, and of its cotangent
    cotangents: list[str] = field(default_factory=list)
    parameter: str = ""  # of a step: its name in the module
    training: bool = True
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        what = f"the {self.phase} of {self.code}"
        if self.phase == "step":
            what = f"{self.code}'s step on {'.'.join(filter(None, (self.module, self.parameter))) or 'a parameter'}"
        elif self.module is not None:
            what = f"the {self.phase} of {self.module or 'the model'} ({self.code})"
        return (
            what
            + f", at step {self.step}" * (self.step is not None)
            + f" on rank {self.rank}" * (self.rank is not None)
        )

    def accounts_for(self, path: str) -> bool:
        """Tell whether the entry at this path is known to be no output: an argument, a parameter or a gradient."""
        gradients = [f"d{name}" for name in self.differentiable]
        known = [*self.positional, *self.keywords, *self.cotangents, *gradients, STATE, GRADIENTS]
        return any(f"{path}.".startswith(f"{name}.") for name in known)

    def entries(self) -> dict[str, Any]:
        return {ORIGIN: dataclasses.asdict(self)}

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Origin | None":
        if (stored := values.get(ORIGIN)) is None:
            return None
        try:
            check_fields("", stored, typing.get_type_hints(cls))
            return cls(**stored)
        except (TypeError, ValueError) as error:
            raise BadInput(f"{ORIGIN}: {error}") from error
