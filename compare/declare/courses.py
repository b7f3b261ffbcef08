"""Declaring an optimizer: the trainings that any optimizer is put through, as a `Space`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import nearest
from .case import Choice, Inputs
from .draw import Draw
from .optimizer import Group, Options, UpdateRule, uneven
from .optimizer_op import OptimizerOp
from .space import Dimensions, Space

Shapes = list[tuple[int, ...]]
_USUAL: Shapes = [(24, 40), (45,), (24, 40)]
_SHAPES: dict[str, Shapes] = {
    "channels_last": [(6, 5, 3, 2)],
    "odd": [(), (1, 7), (3, 1, 11)],
    "large": [(70, 130), (2, 4099)],
}
_SIZES = {"usual": 1.0, "zero": 1.0, "tiny": 1e-8, "huge": 1e8}
_SWINGS = (1.0, 0.3, 3.0, 0.1, 1.0, 0.03, 2.0)  # so that running maxima and clipping come into play
_LRS = (0.05, 0.5)  # Far above the defaults, at which weight decay would hide in a parameter's rounding.
EVENTS: Dimensions = {
    "missing": ("never", "always", "sometimes"),
    "groups": ("one", "three", "late"),
    "schedule": ("none", "lr", "momentum"),
}
_REGIMES: Dimensions = {
    "gradients": tuple(_SIZES),
    **EVENTS,
    "parameters": ("usual", "zero", "transposed", "mixed", *_SHAPES),
    "steps": (8, 300, 2500),
}


def with_events(course: Inputs, values: Dimensions, missing: str, groups: str, schedule: str) -> Inputs:
    """A course of three parameters with one of each kind of `EVENTS`. Groups and schedulers take the other `values`."""
    options, whole = course["options"], course["gradients"]
    others: Options = {
        name: next((x for x in values[name] if x != options.get(name, values[name][0])), None) for name in values
    }
    others = {name: x for name, x in others.items() if x is not None}

    def gradients(draw: Draw, t: int) -> list[Tensor | None]:
        absent = {"never": [], "always": [0], "sometimes": [[0], [0, 2], [], [1], [2]][t % 5]}[missing]
        return [None if i in absent else x for i, x in enumerate(whole(draw, t))]

    def retuned(t: int) -> Options:
        return {name: others[name] for name in ("betas", "momentum") if name in others and t % 4 >= 2}

    own = [{name: others[name] for name in list(others)[start::2]} for start in (0, 1)]
    changes: Inputs = {"gradients": gradients, "schedule": lambda t: 1.0}
    if missing == "always" and not options.get("weight_decay") and "weight_decay" in others:
        changes["options"] = options | {"weight_decay": others["weight_decay"]}  # Nothing else would move it.
    if groups != "one":
        changes["groups"] = [Group([0]), Group([1], own[1]), Group([2], own[0], joins_at=3 * (groups == "late"))]
    if schedule != "none":  # It warms up from 0.
        changes["schedule"] = lambda t: uneven(t) * bool(t)
    if schedule == "momentum":
        changes["retuned"] = retuned
    return course | changes


def _parameters(draw: Draw, kind: str, lr: float, matrices: bool) -> list[Tensor]:
    """About as large as an update, which larger ones would hide in their rounding. The last shows weight decay."""
    shapes = _SHAPES.get(kind, _USUAL)
    if matrices or kind == "mixed":
        shapes = [shape if len(shape) == 2 else (40, 24) for shape in shapes]
    params = [draw.normal(*shape, std=lr * (kind != "zero")) for shape in shapes]
    if draw.dtype is torch.float32 and len(params) > 1:
        params[-1] *= 16
    if kind == "mixed":
        params[1] = params[1].to(torch.bfloat16 if draw.dtype is torch.float32 else torch.float32)
    if kind == "channels_last":
        return [p.contiguous(memory_format=torch.channels_last) for p in params]
    return [p.t().contiguous().t() for p in params] if kind == "transposed" else params


def _course(values: Dimensions, matrices: bool, draw: Draw, **choice: Any) -> Inputs:
    options, kind = {name: choice[name] for name in values}, choice["gradients"]
    params = _parameters(draw, choice["parameters"], options.get("lr", 0.01), matrices)
    means = [draw.normal(*p.shape, std=0.5, dtype=torch.float32) for p in params]
    scales = [draw.uniform(*p.shape[-1:], low=0.3, high=1.7, dtype=torch.float32) for p in params]

    def gradients(draw: Draw, t: int) -> list[Tensor]:
        size, made = _SIZES[kind] * _SWINGS[t % len(_SWINGS)], []
        for p, mean, scale in zip(params, means, scales, strict=True):
            g = (mean + draw.normal(*p.shape, dtype=torch.float32)) * scale * size
            if kind == "zero":  # All of it at some steps, and as in an embedding, some rows at every step.
                g[:: 1 if t in (0, 4) else 3] = 0
            made.append(g.to(p.dtype))
        return made

    course = {"params": params, "gradients": gradients, "steps": choice["steps"], "options": options, "redrawn": False}
    return with_events(course, values, *(choice[name] for name in EVENTS))


def _allows(has_lr: bool, matrices: bool, choice: Choice) -> bool:
    kind, unusual = choice["parameters"], [name for name, values in _REGIMES.items() if choice[name] != values[0]]
    if kind in _SHAPES and ({"missing", "groups", "gradients", "steps"} & set(unusual)):
        return False
    # In 16 bits, a state stops moving once its changes are under half an ulp. No noise models that, so runs stay short.
    if "steps" in unusual and (choice["dtype"] is not torch.float32 or kind == "mixed"):
        return False
    if choice["steps"] == _REGIMES["steps"][-1] and len(unusual) > 1:
        return False
    return (has_lr or choice["schedule"] == "none") and not (matrices and kind == "channels_last")


def _another(default: Any) -> Any:
    if isinstance(default, tuple):
        return tuple(map(_another, default))
    if isinstance(default, float):
        return default / 2 if abs(default) >= 0.1 else 0.3
    return not default if isinstance(default, bool) else default


def optimizer_op(
    name: str,
    kernel: Callable[..., Any],
    reference: Any,
    *,
    vary: Dimensions | None = None,
    variants: Mapping[str, Callable[..., Any]] | None = None,
    forms: Mapping[str, Callable[..., Any]] | None = None,
    matmul_dtype: torch.dtype | None = None,
    matrices_only: bool = False,
    **fields: Any,
) -> OptimizerOp:
    """An op whose kernel is an optimizer's constructor, `kernel(params, **options)`.

    Args:
        reference: a function from the options to an optax GradientTransformation, or to any `(init, update)`. Its
            arguments have the constructor's names, and defaults. With no options, the pair itself will do.
        vary: the other values to try, by option. By default a flag is flipped, and a float is halved or made 0.3.
        variants: references for known mistakes, by what a report should say if one of them explains a failure.
        forms: references that pass too, where the algorithm leaves something open.
        matmul_dtype: if the optimizer multiplies matrices in this dtype by design, whatever the parameters' is.
        fields: more fields of the Op.
    """
    for unknown in fields.keys() - {field.name for field in dataclasses.fields(OptimizerOp)}:
        raise ValueError(f"op {name}: `{unknown}` cannot apply to an optimizer")
    factory = reference if callable(reference) else lambda: reference
    arguments = [p for p in inspect.signature(factory).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    if bare := [p.name for p in arguments if p.default is p.empty]:
        raise ValueError(f"op {name}: expected the reference to have a default for {bare[0]}")
    defaults, vary = {p.name: p.default for p in arguments}, vary or {}
    for option in (option for option in vary if option not in defaults):
        hint = f". Did you mean {guess!r}?" if (guess := nearest(option, defaults)) else ""
        raise ValueError(f"op {name}: `vary` has {option!r}, which is not an argument of the reference{hint}")

    def values_of(option: str) -> Sequence[Any]:
        if option == "lr":
            return tuple(vary.get("lr", _LRS))
        return tuple(dict.fromkeys([defaults[option], *vary.get(option, [_another(defaults[option])])]))

    def case_fields(choice: Choice) -> dict[str, Any]:
        unusual = space.unusual(choice)
        alone = {"quick": choice["steps"] != _REGIMES["steps"][-1]} if len(unusual) <= 1 else {}
        return {"checks": ("determinism",) * (set(unusual) <= {"dtype"})} | alone

    values = {option: values_of(option) for option in defaults}
    space = Space(
        functools.partial(_course, values, matrices_only),
        options=values,
        regimes=_REGIMES,
        dtypes=(torch.float32, torch.bfloat16),
        allows=functools.partial(_allows, "lr" in defaults, matrices_only),
        fields=case_fields,
        calls=(),
    )
    rule = UpdateRule(defaults, variants or {}, forms or {}, matmul_dtype)
    return OptimizerOp(name, kernel, factory, space.cases(), rule=rule, space=space, **fields)
