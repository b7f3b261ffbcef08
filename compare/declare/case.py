"""One input of an op."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from .draw import Draw

Kernel = Callable[..., Any]
Inputs = dict[str, Any]
Choice = dict[str, Any]  # a value for each dimension of a Space, and its "dtype"
EXTRA_CHECKS = ("stages", "determinism", "layout", "stale", "configs")
# A case has these if it names them. "stale" includes the next three, and "determinism" the last.
OPT_IN_CHECKS = ("tangent", "edited", "held", "continued", "twice")


def as_names(names: Any) -> Any:
    """A bare string stands for one name, since `("x")` is an easy slip for `("x",)`."""
    return (names,) if isinstance(names, str) else names


@dataclass(frozen=True)
class Case:
    """One input. `draw` returns the kernel's arguments by name."""

    name: str
    draw: Callable[[Draw], Inputs]
    dtype: torch.dtype = torch.float32  # the working dtype: what an honest kernel rounds to
    quick: bool = True  # whether the quick suite has it too
    checks: tuple[str, ...] = EXTRA_CHECKS  # beyond accuracy, gradients and memory, which always run
    gradients: bool = True
    tf32: bool = False  # run with tf32 allowed
    gpu_gib: float = 0  # if set, the case needs a GPU with this much free memory
    # Judge only this part of the named axes, along which the op's results must be independent.
    window: Mapping[str, slice] = field(default_factory=dict)
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # where they differ from the op's
    output_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)  # likewise
    cotangents: Mapping[str, Tensor] = field(default_factory=dict)  # by output; if none are given, they are drawn
    frozen: tuple[str, ...] = ()  # differentiable inputs whose gradients this case does not ask for
    optional: bool = False  # It has arguments that a kernel need not take: someone else's that raises has refused it.
    # The level that a kernel must meet if the reference has no marks. None takes either, and reports which.
    precision: Literal["fused", "eager"] | None = None
    choice: Choice = field(default_factory=dict)  # if a Space made it
    ranks: int = 0  # if a Sharding made it
    sharding: Any = None

    def __post_init__(self) -> None:
        if self.precision not in ("fused", "eager", None):
            raise ValueError(f'case {self.name}: expected precision "fused", "eager" or None, got {self.precision!r}')
        object.__setattr__(self, "checks", as_names(self.checks))
        object.__setattr__(self, "frozen", as_names(self.frozen))
        object.__setattr__(self, "axes", {name: as_names(axes) for name, axes in self.axes.items()})
