"""The trainings that any optimizer is put through, as a `Space`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .case import Case, Choice, Inputs
from .draw import Draw
from .optimizer import Options, ParamGroup, uneven_schedule
from .space import Dimensions, Space

Shapes = list[tuple[int, ...]]
Accepts = Callable[[Options], bool]  # whether the reference takes these options together
_USUAL_SHAPES: Shapes = [(24, 40), (45,), (24, 40)]
_OTHER_SHAPES: dict[str, Shapes] = {
    "channels_last": [(6, 5, 3, 2)],
    "odd": [(), (1, 7), (3, 1, 11)],
    "large": [(70, 130), (2, 4099)],
    # Low-bit optimizers quantise only large tensors of whole blocks. This is 24 blocks of 4,096, and over 2^16.
    "blocks": [(256, 384)],
}
_STEPS_ON_BLOCKS = 5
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
    "groups": (*EVENTS["groups"], "overriding"),
    "parameters": ("usual", "zero", "transposed", "mixed", *_OTHER_SHAPES),
    "steps": (8, 300, _LONGEST_RUN),
}


def other_values(options: Options, values: Dimensions) -> Options:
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
    others = other_values(options, values)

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


def _with_an_overriding_group(plan: Inputs, values: Dimensions, accepts: Accepts) -> Inputs:
    """Give the constructor other options, which one group sets back. As for biases, that group has no weight decay."""
    options = plan["options"]
    others: Options = {}
    for name, x in other_values(options, values).items():
        if accepts(options | others | {name: x}):
            others[name] = x
    overriding = {name: options[name] for name in others}
    if others.get("weight_decay"):
        overriding["weight_decay"] = 0.0
    return plan | {"options": options | others, "groups": [ParamGroup([0, 1], overriding), ParamGroup([2])]}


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


def _plan(values: Dimensions, matrices_only: bool, accepts: Accepts, draw: Draw, **choice: Any) -> Inputs:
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

    steps = _STEPS_ON_BLOCKS if choice["parameters"] == "blocks" else choice["steps"]
    plan = {"params": params, "gradients": gradients, "steps": steps, "options": options, "redrawn": False}
    if choice["groups"] == "overriding":
        return _with_an_overriding_group(
            with_events(plan, values, choice["missing"], "one", choice["schedule"]), values, accepts
        )
    return with_events(plan, values, *(choice[name] for name in EVENTS))


def _allows(has_lr: bool, matrices_only: bool, choice: Choice) -> bool:
    kind = choice["parameters"]
    unusual = {name for name, values in _REGIMES.items() if choice[name] != values[0]}
    if kind in _OTHER_SHAPES and unusual & {"missing", "groups", "steps"}:
        return False
    if kind in _OTHER_SHAPES and kind != "blocks" and "gradients" in unusual:
        return False
    # In 16 bits, a state stops moving once its changes are under half an ulp. No noise models that, so runs stay short.
    if "steps" in unusual and (choice["dtype"] is not torch.float32 or kind == "mixed"):
        return False
    if choice["steps"] == _LONGEST_RUN and len(unusual) > 1:
        return False
    if matrices_only and kind == "channels_last":
        return False
    return has_lr or choice["schedule"] == "none"


def another_value(default: object) -> object:
    """The second value to try for an option that `vary` does not name."""
    if isinstance(default, tuple):
        return tuple(map(another_value, default))
    if isinstance(default, float):
        return default / 2 if abs(default) >= 0.1 else 0.3
    if isinstance(default, bool):
        return not default
    return default


class _TrainingSpace(Space):
    """Its suites also try the options in each dtype. They have only a few cases of blocks, which are dear."""

    def _is_crossed(self, choice: Choice) -> bool:
        """Whether the full suite may cross this choice's regimes. A search crosses any."""
        apart = {"parameters": "blocks", "groups": "overriding"}
        return self.allows(choice) and all(choice[name] != x or name in self.pins for name, x in apart.items())

    def _covering(self, cases: Sequence[Case]) -> Iterator[Choice]:
        """The options of a few of these cases, which between them have every value of every option."""
        unusual = [self.unusual(case.choice) for case in cases]
        found = [{name: x for name, x in choice.items() if name in self.options} for choice in unusual]
        left = {pair for options in found for pair in options.items()}
        while left:
            best = max(found, key=lambda options: len(left & set(options.items())))
            left -= set(best.items())
            yield best

    def _further(self, cases: Sequence[Case]) -> Iterator[tuple[Choice, bool]]:
        """The unusual values of each further case, and whether it is quick."""
        alone = [{name: x} for name in self.options for x in self.dimensions[name][1:]]
        together = list(self._covering([case for case in cases if case.quick]))
        for options in (*alone, *together):
            yield options | {"dtype": torch.bfloat16}, True
            yield options | {"parameters": "mixed"}, True
            yield options | {"parameters": "mixed", "dtype": torch.bfloat16}, False
        for dtype in (torch.float32, torch.bfloat16):
            yield {"groups": "overriding", "dtype": dtype}, True
            yield {"parameters": "blocks", "dtype": dtype}, True
            for more in ({"gradients": "zero"}, *together):
                yield more | {"parameters": "blocks", "dtype": dtype}, dtype is torch.float32

    def cases(self) -> list[Case]:
        crossed = Space.cases(dataclasses.replace(self, allows=self._is_crossed))
        cases = {case.name: case for case in crossed}
        for values, quick in self._further(crossed):
            if self.allows(choice := {**self.usual, **values, **self.pins}):
                case = self.case(choice, quick)
                if case.quick or case.name not in cases:
                    cases[case.name] = case
        return list(cases.values())


def optimizer_space(defaults: Mapping[str, object], vary: Dimensions, matrices_only: bool, accepts: Accepts) -> Space:
    """The space of trainings for a reference with these options. `optimizer_op` describes the other arguments."""

    def values_of(option: str) -> Sequence[object]:
        if option == "lr":
            return tuple(vary.get("lr", _LEARNING_RATES))
        return tuple(dict.fromkeys([defaults[option], *vary.get(option, [another_value(defaults[option])])]))

    def case_fields(choice: Choice) -> dict[str, object]:
        unusual = space.unusual(choice)
        # Any option, group or kind of parameter may bring a state of its own, which a resume must not lose.
        resumes = not unusual.keys() & {"gradients", "steps"}
        fields: dict[str, object] = {"checks": ("determinism",) if resumes else ()}
        if len(unusual) <= 1:
            fields["quick"] = choice["steps"] != _LONGEST_RUN
        return fields

    def allows(choice: Choice) -> bool:
        return _allows("lr" in defaults, matrices_only, choice) and accepts({name: choice[name] for name in defaults})

    values = {option: values_of(option) for option in defaults}
    space = _TrainingSpace(
        functools.partial(_plan, values, matrices_only, accepts),
        options=values,
        regimes=_REGIMES,
        dtypes=(torch.float32, torch.bfloat16),
        allows=allows,
        fields=case_fields,
        calls=(),
    )
    return space
