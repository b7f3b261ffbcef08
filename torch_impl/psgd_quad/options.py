"""The names and the ranges of the optimizer's options."""

import difflib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

_NEAR_MISS = 0.83  # max_momentum, which a scheduler adds, is 0.8 from momentum.
_AT_LEAST_0: tuple[str, Callable[[Any], Any]] = ("a number of at least 0", lambda x: x >= 0)
_FROM_0_TO_1: tuple[str, Callable[[Any], Any]] = ("a number from 0 to 1", lambda x: 0 <= x <= 1)
_RULES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "lr": _AT_LEAST_0,
    "momentum": ("a number from 0 to below 1", lambda x: 0 <= x < 1),
    "lr_preconditioner": ("a number from 0 to below 2, which keeps Q positive definite", lambda x: 0 <= x < 2),
    "preconditioner_init_scale": ("a positive number or None", lambda x: x is None or 0 < x < float("inf")),
    "preconditioner_max_size": _AT_LEAST_0,
    "preconditioner_max_skew": _AT_LEAST_0,
    "betaL": _FROM_0_TO_1,
    "damping": _AT_LEAST_0,
    "grad_clip_max_amps": ("two positive numbers", lambda x: len(x) == 2 and x[0] > 0 and x[1] > 0),
    "preconditioner_update_probability": _FROM_0_TO_1,
    "weight_decay": _AT_LEAST_0,
    "seed": ("an integer from 0 to below 2^64", lambda x: type(x) is int and 0 <= x < 2**64),
}


def check_spelling(group: Mapping[str, Any], options: Collection[str]) -> None:
    """Schedulers and trainers keep keys of their own in a group, so only a near miss is refused."""
    known = {name.lower(): name for name in options} | {"learning_rate": "lr", "lr_params": "lr"}
    for key in (key for key in group if key not in options):
        for near in difflib.get_close_matches(str(key).lower(), known, 1, _NEAR_MISS):
            if known[near] not in group:
                raise ValueError(f"{key}: PSGDQuad has no such option. Did you mean {known[near]!r}?")


def check_types(options: Mapping[str, Any]) -> None:
    """Check what kind of thing each option is. A tensor is read as a number, so it can be given no gradient."""
    if options.get("preconditioner_dtype") not in (None, torch.float32, torch.bfloat16):
        got = options["preconditioner_dtype"]
        raise ValueError(f"preconditioner_dtype: expected torch.float32, torch.bfloat16 or None, got {got!r}")
    for name in _RULES:
        value = options[name]
        for x in value if isinstance(value, tuple | list) else [value]:
            if not isinstance(x, Tensor):
                continue
            if x.requires_grad:
                raise ValueError(f"{name}: the step is not differentiable, but this tensor requires a gradient")
            if x.numel() != (2 if x is value and name == "grad_clip_max_amps" else 1):
                raise ValueError(f"{name}: expected {_RULES[name][0]}, got a tensor {list(x.shape)}")


def check_options(options: Mapping[str, Any]) -> None:
    check_types(options)
    for name, (wanted, allowed) in _RULES.items():
        try:
            fine = allowed(options[name])
        except TypeError:
            fine = False
        if not fine:
            raise ValueError(f"{name}: expected {wanted}, got {options[name]!r}")
