"""The generated cases of `psgd_quad`."""

from typing import Any

import torch

from ...declare import Draw, Inputs, Space
from ...declare.case import Choice
from ...declare.courses import EVENTS, with_events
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
_BY_GROUP = {name: _OPTIONS[name] for name in ("lr", "momentum", "weight_decay")}
_SIZES = {"usual": lambda t: 1.0, "zero": lambda t: float(t != 1), "tiny": lambda t: 1e-12, "huge": lambda t: 1e6}
_SHAPE = (40, 5)  # a diagonal factor and a dense one
_REGIMES = {
    "gradients": tuple(_SIZES),
    **EVENTS,
    "parameters": ("usual", "transposed", "channels_last", "mixed"),
    "steps": (3, 24),  # The momentum's warm-up ends at step 19.
}


def _course(draw: Draw, **choice: Any) -> Inputs:
    kind, eventful = choice["parameters"], any(choice[name] != values[0] for name, values in EVENTS.items())
    shapes = [(1, *_SHAPE, 1) if kind == "channels_last" else _SHAPE] * (3 if eventful else 1 + (kind == "mixed"))
    steps = max(choice["steps"], 4 * eventful)
    course = psgd_inputs(shapes, steps, _SIZES[choice["gradients"]], **{name: choice[name] for name in _OPTIONS})(draw)
    params = course["params"]
    if kind == "mixed":
        params[1] = params[1].to(BF16 if draw.dtype is FP32 else FP32)
    elif kind != "usual":
        params[0] = (
            params[0].t().contiguous().t() if kind == "transposed" else params[0].to(memory_format=torch.channels_last)
        )
    return with_events(course, _BY_GROUP, *(choice[name] for name in EVENTS))


def _fields(choice: Choice) -> dict[str, Any]:
    """A thin wrapper around other code may not take groups, or a parameter with no gradient."""
    return {
        "checks": (),
        "optional": any(choice[name] != _REGIMES[name][0] for name in ("groups", "missing", "parameters")),
    }


def _allows(choice: Choice) -> bool:
    """The reference starts all its states at once, which the automatic scale would show."""
    return choice["preconditioner_init_scale"] is not None or (
        choice["missing"] == "never" and choice["groups"] == "one"
    )


SPACE = Space(
    _course, options=_OPTIONS, regimes=_REGIMES, dtypes=(FP32, BF16), allows=_allows, fields=_fields, calls=()
)
