"""What a dump from `capture` or `watch` says of the call that it holds."""

import dataclasses
import typing
from dataclasses import dataclass, field
from typing import Literal

import torch.distributed

from ..errors import BadInput
from ..stored import check_fields
from .paths import Values, is_under

ORIGIN = "kerntwin_origin"
STATE, GRADIENTS = "module_state", "module_gradients"  # the entries with a module's own tensors, by name
Phase = Literal["forward", "backward", "step"]
Cause = Literal["not_finite", "ignored_labels", "jump", "by_hand", "mismatch"]  # why a dump was written


def own_rank() -> int | None:
    """Give this process's rank, or None if it trains alone."""
    several = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if several and torch.distributed.get_world_size() > 1 else None


@dataclass
class Origin:
    """Where a dump's call was made, and which entries are what. Nothing is ever imported by these names."""

    phase: Phase
    code: str  # the name of the function or the class
    module: str | None = None  # its qualified name in the model, which is "" for the model itself
    step: int | None = None
    rank: int | None = field(default_factory=own_rank)
    positional: list[str] = field(default_factory=list)  # the entries that were passed by position
    keywords: list[str] = field(default_factory=list)  # and those passed by name
    differentiable: list[str] = field(default_factory=list)  # the paths of those that required a gradient
    outputs: list[str] = field(default_factory=list)  # the path of each output
    cotangents: list[str] = field(default_factory=list)  # and of its cotangent
    parameter: str = ""  # of a step: its name in the module
    training: bool = True
    notes: list[str] = field(default_factory=list)
    cause: Cause = "not_finite"

    @property
    def is_finite(self) -> bool:
        """Whether the dump is of a whole model's call in which no bad value was seen."""
        return self.cause in ("jump", "by_hand")

    def __str__(self) -> str:
        if self.phase == "step":
            text = f"{self.code}'s step on {'.'.join(filter(None, (self.module, self.parameter))) or 'a parameter'}"
        elif self.module is not None:
            text = f"the {self.phase} of {self.module or 'the model'} ({self.code})"
        else:
            text = f"the {self.phase} of {self.code}"
        if self.step is not None:
            text += f", at step {self.step}"
        if self.rank is not None:
            text += f" on rank {self.rank}"
        return text

    def accounts_for(self, path: str) -> bool:
        """Tell whether the entry at this path is known to be no output: an argument, a parameter or a gradient."""
        gradients = [f"d{name}" for name in self.differentiable]
        known = [*self.positional, *self.keywords, *self.cotangents, *gradients, STATE, GRADIENTS]
        return any(is_under(path, name) for name in known)

    def entries(self) -> dict[str, object]:
        return {ORIGIN: dataclasses.asdict(self)}

    @classmethod
    def of(cls, values: Values) -> "Origin | None":
        """Read a dump's origin. A dump that someone saved by hand has none."""
        if (stored := values.get(ORIGIN)) is None:
            return None
        try:
            check_fields("", stored, typing.get_type_hints(cls))
            return cls(**stored)
        except (TypeError, ValueError) as error:
            raise BadInput(f"{ORIGIN}: {error}") from error
