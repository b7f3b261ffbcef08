"""The generated cases of `psgd_quad`."""

from typing import Any

import torch

from ...declare import Draw, Inputs, Space
from ...declare.case import Choice
from ...declare.optimizer_cases import EVENTS, with_events
from ..naming import BF16, FP32
from .inputs import psgd_inputs

_OPTIONS = {
    "lr": (0.01, 0.5),
    "momentum": (0.95, 0.5),
    "lr_preconditioner": (0.1, 0.5),
    "preconditioner_init_scale": (1.0, 3.0, None),
    "preconditioner_max_size": (float("inf"), 4),
    "preconditioner_max_skew": (1.0, 100.0),
    "betaL": (0.9, 0.5),
    "damping": (1e-9, 0.05),
    "grad_clip_max_amps": ((2.0, 10.0), (0.5, 1.0)),
    # At 0 no coin is needed to know that the factors must stay, so this shows even if the draws cannot be matched.
    "preconditioner_update_probability": (1.0, 0.0),
    "update_preconditioner_first": (True, False),
    "whiten_grad": (True, False),
    "weight_decay": (0.0, 0.5),
}
_SET_BY_GROUPS = {name: _OPTIONS[name] for name in ("lr", "momentum", "weight_decay")}
_GRADIENT_SIZES = {
    "usual": lambda step: 1.0,
    "zero": lambda step: float(step != 1),
    "tiny": lambda step: 1e-12,
    "huge": lambda step: 1e6,
}
_SHAPE = (40, 5)  # a diagonal factor and a dense one
_REGIMES = {
    "gradients": tuple(_GRADIENT_SIZES),
    **EVENTS,
    "parameters": ("usual", "transposed", "channels_last", "mixed"),
    "steps": (3, 24),  # The momentum's warm-up ends at step 19.
}


def _plan(draw: Draw, **choice: Any) -> Inputs:
    kind, steps = choice["parameters"], choice["steps"]
    count = 2 if kind == "mixed" else 1
    if any(choice[name] != values[0] for name, values in EVENTS.items()):
        count, steps = 3, max(steps, 4)  # The events need three parameters, and a late group joins in the fourth step.
    shape = (1, *_SHAPE, 1) if kind == "channels_last" else _SHAPE
    options = {name: choice[name] for name in _OPTIONS}
    plan = psgd_inputs([shape] * count, steps, _GRADIENT_SIZES[choice["gradients"]], **options)(draw)
    params = plan["params"]
    if kind == "mixed":
        params[1] = params[1].to(BF16 if draw.dtype is FP32 else FP32)
    elif kind == "transposed":
        params[0] = params[0].t().contiguous().t()
    elif kind == "channels_last":
        params[0] = params[0].to(memory_format=torch.channels_last)
    return with_events(plan, _SET_BY_GROUPS, *(choice[name] for name in EVENTS))


def _case_fields(choice: Choice) -> dict[str, object]:
    """A thin wrapper around other code may refuse groups, a missing gradient or an unusual parameter."""
    optional = any(choice[name] != _REGIMES[name][0] for name in ("groups", "missing", "parameters"))
    return {"checks": (), "optional": optional}


def _allows(choice: Choice) -> bool:
    """The reference takes the automatic scale from the first step, so all parameters must then start in that step."""
    start_together = choice["missing"] == "never" and choice["groups"] == "one"
    return start_together or choice["preconditioner_init_scale"] is not None


SPACE = Space(
    _plan, options=_OPTIONS, regimes=_REGIMES, dtypes=(FP32, BF16), allows=_allows, fields=_case_fields, calls=()
)
