"""The trainings that any optimizer is put through, as a `Space`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .case import Choice, Inputs
from .draw import Draw
from .optimizer import Options, ParamGroup, uneven_schedule
from .space import Dimensions, Space

Shapes = list[tuple[int, ...]]
_USUAL_SHAPES: Shapes = [(24, 40), (45,), (24, 40)]
_OTHER_SHAPES: dict[str, Shapes] = {
    "channels_last": [(6, 5, 3, 2)],
    "odd": [(), (1, 7), (3, 1, 11)],
    "large": [(70, 130), (2, 4099)],
}
_GRADIENT_SIZES = {"usual": 1.0, "zero": 1.0, "tiny": 1e-8, "huge": 1e8}
# The gradients' size swings from step to step, so that running maxima and clipping come into play.
_SWINGS = (1.0, 0.3, 3.0, 0.1, 1.0, 0.03, 2.0)
# These are far above the usual defaults, at which weight decay would hide in a parameter's rounding.
_LEARNING_RATES = (0.05, 0.5)
# The parameters that have no gradient. The steps cycle through each list.
_WITHOUT_GRADIENT: dict[str, list[list[int]]] = {
    "never": [[]],
    "always": [[0]],
    "sometimes": [[0], [0, 2], [], [1], [2]],
}
_LATE_GROUP_JOINS_AT = 3
_LONGEST_RUN = 2500
EVENTS: Dimensions = {
    "missing": tuple(_WITHOUT_GRADIENT),
    "groups": ("one", "three", "late"),
    "schedule": ("none", "lr", "momentum"),
}
_REGIMES: Dimensions = {
    "gradients": tuple(_GRADIENT_SIZES),
    **EVENTS,
    "parameters": ("usual", "zero", "transposed", "mixed", *_OTHER_SHAPES),
    "steps": (8, 300, _LONGEST_RUN),
}


def _other_values(options: Options, values: Dimensions) -> Options:
    """For each option, the first of its `values` that the case does not have already. None does not count."""
    others = {}
    for name, listed in values.items():
        other = next((x for x in listed if x != options.get(name, listed[0])), None)
        if other is not None:
            others[name] = other
    return others


def _warming_up(step: int) -> float:
    return uneven_schedule(step) if step else 0.0


def with_events(plan: Inputs, values: Dimensions, missing: str, groups: str, schedule: str) -> Inputs:
    """Add one of each kind of `EVENTS` to a training of three parameters.

    Args:
        plan: the fields of a `TrainingPlan`.
        values: the values of each option that a group or a scheduler may set.
        missing, groups, schedule: the choice in each dimension of `EVENTS`.

    Returns:
        The fields of the new plan.
    """
    options = plan["options"]
    others = _other_values(options, values)

    def gradients(draw: Draw, step: int) -> list[Tensor | None]:
        cycle = _WITHOUT_GRADIENT[missing]
        absent = cycle[step % len(cycle)]
        return [None if i in absent else grad for i, grad in enumerate(plan["gradients"](draw, step))]

    def retuned(step: int) -> Options:
        if step % 4 < 2:
            return {}
        return {name: others[name] for name in ("betas", "momentum") if name in others}

    changes: Inputs = {"gradients": gradients, "schedule": (lambda step: 1.0) if schedule == "none" else _warming_up}
    if missing == "always" and not options.get("weight_decay") and "weight_decay" in others:
        # Only weight decay would move a parameter that never has a gradient.
        changes["options"] = options | {"weight_decay": others["weight_decay"]}
    if groups != "one":
        pairs = list(others.items())
        changes["groups"] = [
            ParamGroup([0]),
            ParamGroup([1], dict(pairs[1::2])),
            ParamGroup([2], dict(pairs[::2]), joins_at=_LATE_GROUP_JOINS_AT if groups == "late" else 0),
        ]
    if schedule == "momentum":
        changes["retuned"] = retuned
    return plan | changes


def _parameters(draw: Draw, kind: str, lr: float, matrices_only: bool) -> list[Tensor]:
    """Draw parameters about as large as an update, since larger ones would hide it in their rounding."""
    shapes = _OTHER_SHAPES.get(kind, _USUAL_SHAPES)
    if matrices_only or kind == "mixed":
        shapes = [shape if len(shape) == 2 else (40, 24) for shape in shapes]
    params = [draw.normal(*shape, std=0.0 if kind == "zero" else lr) for shape in shapes]
    if draw.dtype is torch.float32 and len(params) > 1:
        params[-1] *= 16  # One larger parameter shows the weight decay.
    if kind == "mixed":
        params[1] = params[1].to(torch.bfloat16 if draw.dtype is torch.float32 else torch.float32)
    if kind == "channels_last":
        return [p.contiguous(memory_format=torch.channels_last) for p in params]
    if kind == "transposed":
        return [p.t().contiguous().t() for p in params]
    return params


def _plan(values: Dimensions, matrices_only: bool, draw: Draw, **choice: Any) -> Inputs:
    options = {name: choice[name] for name in values}
    params = _parameters(draw, choice["parameters"], options.get("lr", 0.01), matrices_only)
    means = [draw.normal(*p.shape, std=0.5, dtype=torch.float32) for p in params]
    scales = [draw.uniform(*p.shape[-1:], low=0.3, high=1.7, dtype=torch.float32) for p in params]

    def gradients(draw: Draw, step: int) -> list[Tensor]:
        size = _GRADIENT_SIZES[choice["gradients"]] * _SWINGS[step % len(_SWINGS)]
        grads = []
        for param, mean, scale in zip(params, means, scales, strict=True):
            grad = (mean + draw.normal(*param.shape, dtype=torch.float32)) * scale * size
            if choice["gradients"] == "zero" and step in (0, 4):
                grad.zero_()
            elif choice["gradients"] == "zero":
                grad[::3] = 0  # As in an embedding, some rows never get a gradient.
            grads.append(grad.to(param.dtype))
        return grads

    plan = {"params": params, "gradients": gradients, "steps": choice["steps"], "options": options, "redrawn": False}
    return with_events(plan, values, *(choice[name] for name in EVENTS))


def _allows(has_lr: bool, matrices_only: bool, choice: Choice) -> bool:
    kind = choice["parameters"]
    unusual = {name for name, values in _REGIMES.items() if choice[name] != values[0]}
    if kind in _OTHER_SHAPES and unusual & {"missing", "groups", "gradients", "steps"}:
        return False
    # In 16 bits, a state stops moving once its changes are under half an ulp. No noise models that, so runs stay short.
    if "steps" in unusual and (choice["dtype"] is not torch.float32 or kind == "mixed"):
        return False
    if choice["steps"] == _LONGEST_RUN and len(unusual) > 1:
        return False
    if matrices_only and kind == "channels_last":
        return False
    return has_lr or choice["schedule"] == "none"


def _another_value(default: object) -> object:
    """The second value to try for an option that `vary` does not name."""
    if isinstance(default, tuple):
        return tuple(map(_another_value, default))
    if isinstance(default, float):
        return default / 2 if abs(default) >= 0.1 else 0.3
    if isinstance(default, bool):
        return not default
    return default


def optimizer_space(defaults: Mapping[str, object], vary: Dimensions, matrices_only: bool) -> Space:
    """The space of trainings for a reference with these options. `optimizer_op` describes the other arguments."""

    def values_of(option: str) -> Sequence[object]:
        if option == "lr":
            return tuple(vary.get("lr", _LEARNING_RATES))
        return tuple(dict.fromkeys([defaults[option], *vary.get(option, [_another_value(defaults[option])])]))

    def case_fields(choice: Choice) -> dict[str, object]:
        unusual = space.unusual(choice)
        fields: dict[str, object] = {"checks": ("determinism",) if set(unusual) <= {"dtype"} else ()}
        if len(unusual) <= 1:
            fields["quick"] = choice["steps"] != _LONGEST_RUN
        return fields

    values = {option: values_of(option) for option in defaults}
    space = Space(
        functools.partial(_plan, values, matrices_only),
        options=values,
        regimes=_REGIMES,
        dtypes=(torch.float32, torch.bfloat16),
        allows=functools.partial(_allows, "lr" in defaults, matrices_only),
        fields=case_fields,
        calls=(),
    )
    return space
