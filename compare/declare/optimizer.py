"""The parts of an optimizer's declaration: how its reference is used, and the training that a case puts it through."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .draw import Draw
from .quantized_state import QuantizedState
from .randomness import Randomness

Options = dict[str, Any]  # an optimizer's options by name
# From the options to an optax GradientTransformation, or to any pair (init, update) with optax's signatures
ReferenceFactory = Callable[..., Any]
ReadState = Callable[[Optimizer, Tensor], Mapping[str, Tensor] | None]
StateFlaws = Callable[[Mapping[str, Tensor]], Sequence[str]]
EvalParams = Callable[[Any, Any], Any]  # from the reference's state and the parameter to its value after `eval()`
GroupKeys = Callable[[Tensor], Mapping[str, object]]
MatmulDtype = torch.dtype | Callable[[Options], torch.dtype | None] | None


@dataclass(frozen=True, kw_only=True)
class UpdateRule:
    """What an optimizer op declares beside its reference. `optimizer_op` describes each field."""

    defaults: Mapping[str, Any]  # the reference's options, with their defaults
    variants: Mapping[str, ReferenceFactory] = field(default_factory=dict)
    forms: Mapping[str, ReferenceFactory] = field(default_factory=dict)
    matmul_dtype: MatmulDtype = None
    randomness: Randomness | None = None
    read_state: ReadState | None = None
    state_flaws: StateFlaws | None = None
    not_for_update: tuple[str, ...] = ()
    eval_params: EvalParams | None = None
    group_keys: GroupKeys | None = None
    quantized_state: QuantizedState | None = None

    def matmul_dtype_for(self, options: Options, param: Tensor) -> torch.dtype:
        """The dtype in which the optimizer multiplies this parameter's matrices under these options."""
        declared = self.matmul_dtype(options) if callable(self.matmul_dtype) else self.matmul_dtype
        return declared or param.dtype


@dataclass(frozen=True)
class ParamGroup:
    """One of an optimizer's `param_groups`."""

    members: Sequence[int]  # positions among the parameters
    options: Options = field(default_factory=dict)
    joins_at: int = 0  # the step before which it is added to the optimizer


def uneven_schedule(step: int) -> float:
    """A factor on the learning rate. It changes at every step, so that ignoring a scheduler shows at once."""
    return (1.0, 0.5, 0.75)[step % 3]


@dataclass(frozen=True)
class TrainingPlan:
    """The training that one case puts an optimizer through. The case's `draw` returns these fields by name.

    Args:
        params: The parameters at the start.
        gradients: `gradients(draw, step)` gives each parameter's gradient, or None where it has none.
        steps: How many steps to take.
        options: The arguments of the constructor.
        param_scale: The size of redrawn parameters, in units of lr.
        target: If it is set, no reference takes part. The updates must then approach `target(gradients)`.
        within: The relative distance from the target at which they must end.
        redrawn: Give the parameters new values before each step. Large ones would hide an update in their rounding.
        groups: The parameter groups. By default there is one.
        schedule: The factor on the learning rate at each step.
        retuned: The other options that a scheduler sets for each step.

    Example:
        >>> def draw(d):
        ...     gradients = lambda d, step: [d.normal(8, 8)]
        ...     return {"params": [d.normal(8, 8)], "gradients": gradients, "steps": 4, "options": {"lr": 0.1}}
        >>> case = compare.Case("square", draw)
    """

    params: Sequence[Tensor]
    gradients: Callable[[Draw, int], Sequence[Tensor | None]]
    steps: int
    options: Options
    param_scale: float = 0.25
    target: Callable[[Sequence[Tensor | None]], list[Tensor]] | None = None
    within: float = 0.0
    redrawn: bool = True
    groups: Sequence[ParamGroup] = ()
    schedule: Callable[[int], float] = uneven_schedule
    retuned: Callable[[int], Options] = lambda step: {}

    def split_by(self, group_keys: GroupKeys) -> "TrainingPlan":
        """The same training, with its groups split so that each has the keys that its parameters need."""
        groups = []
        for group in self.groups or [ParamGroup(range(len(self.params)))]:
            keys = {i: dict(group_keys(self.params[i])) for i in group.members}
            for kind in {repr(own): own for own in keys.values()}.values():
                members = [i for i, own in keys.items() if own == kind]
                groups.append(ParamGroup(members, group.options | kind, group.joins_at))
        return replace(self, groups=groups)
