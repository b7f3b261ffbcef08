"""One input of an op."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from .draw import Draw

Kernel = Callable[..., Any]
Inputs = dict[str, Any]  # A function's arguments by name. Each may be nested.
Choice = dict[str, Any]  # A value for each dimension of a Space, and for "dtype".
Precision = Literal["fused", "eager", "fp8", "fast_accum"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
EXTRA_CHECKS = ("stages", "determinism", "layout", "stale", "configs")
CALLING_CHECKS = ("frozen", "no_grad", "compiled", "graphed")  # Other ways in which a model calls a kernel
DEFAULT_CHECKS = (*EXTRA_CHECKS, *CALLING_CHECKS)
# A case has these if it names them. "stale" includes "edited", "held" and "continued", and "determinism" "twice".
OPT_IN_CHECKS = ("batch_invariance", "row_invariance", "tangent", "persistence", "edited", "held", "continued", "twice")


def as_names(names: str | tuple[str, ...]) -> tuple[str, ...]:
    """A bare string stands for one name, since `("x")` is an easy slip for `("x",)`."""
    return (names,) if isinstance(names, str) else names


@dataclass(frozen=True)
class Case:
    """One input of an op, and how to judge the kernel on it.

    Args:
        name: With the run's seed, it decides the random values.
        draw: A function from a `Draw` to the kernel's arguments by name.
        dtype: The working dtype: the one that an honest kernel rounds to. With fp8 or fp4, that holds only for its
            inputs and results, and it rounds to bf16 on the way.
        quick: Whether the quick suite has this case too.
        checks: The checks to run beside accuracy, gradients and memory, which always run.
        gradients: Whether the gradients of the op's `differentiable` inputs are judged.
        frozen: Those among them whose gradients this case does not ask for.
        cotangents: What to pull back, by result. If none is given, they are drawn. If some are, the others are zero.
        tf32: Whether the kernel runs with tf32 allowed, and gets a budget for that.
        precision: The level that the kernel must meet, "fused" or "eager". With None, it gets the eager level only
            where it is seen to do arithmetic in 16-bit torch ops. "fp8" says that it rounds the operands of its matmuls
            to fp8, and "fast_accum" that it never promotes its sums of fp8 products. A reference with marks has no
            levels.
        chances: For a sampler, whose reference is in torch and returns one id for each row. It is a function from the
            inputs to the least and the most chance that each id may have, both [rows, ids]. The draws are then held
            to those, and not to the reference's own.
        optional: Whether the case has arguments that a kernel need not take. Someone else's kernel that raises has
            then refused it.
        other_dtypes: If the kernel refuses the case, it is drawn in each of these until the kernel takes one.
        gpu_gib: If set, the case needs a GPU with this much free memory.
        window: A slice for some named axes. Only that part is judged, so the op's results must be independent along
            them. It is for cases that are too large for the reference.
        axes: As in `Op`, where this case differs.
        output_dtypes: As in `Op`, where this case differs.
        choice: The values from which a `Space` made this case. It sets this itself.
        ranks: On how many ranks the case runs. A `Sharding` sets this itself.
        sharding: The `Sharding` that did so.

    Example:
        >>> case = compare.Case("wide", lambda draw: {"x": draw.normal(4, 8192)}, torch.bfloat16, checks=("layout",))
    """

    name: str
    draw: Callable[[Draw], Inputs]
    dtype: torch.dtype = torch.float32
    quick: bool = True
    checks: tuple[str, ...] = DEFAULT_CHECKS
    _: KW_ONLY
    # The backward
    gradients: bool = True
    frozen: tuple[str, ...] = ()
    cotangents: Mapping[str, Any] = field(default_factory=dict)
    # What the kernel must do
    tf32: bool = False
    precision: Precision | None = None
    chances: Callable[[Inputs], tuple[Tensor, Tensor]] | None = None
    optional: bool = False
    other_dtypes: tuple[torch.dtype, ...] = ()
    # A large case
    gpu_gib: float = 0
    window: Mapping[str, slice] = field(default_factory=dict)
    # Where it differs from its op
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    output_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    # Where it came from
    choice: Choice = field(default_factory=dict)
    ranks: int = 0
    sharding: Any = None  # A Sharding holds cases, so this module cannot import that type.

    def __post_init__(self) -> None:
        if self.precision not in (*PRECISIONS, None):
            known = ", ".join(f'"{name}"' for name in PRECISIONS)
            raise ValueError(f"case {self.name}: expected precision {known} or None, got {self.precision!r}")
        object.__setattr__(self, "checks", as_names(self.checks))
        object.__setattr__(self, "frozen", as_names(self.frozen))
        object.__setattr__(self, "axes", {name: as_names(axes) for name, axes in self.axes.items()})

    @property
    def inner_dtype(self) -> torch.dtype:
        """What an honest kernel rounds to on the way. Nobody does arithmetic in fp8."""
        return torch.bfloat16 if self.dtype.itemsize == 1 else self.dtype
