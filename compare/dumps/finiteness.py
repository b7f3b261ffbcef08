"""Whether tensors are finite, from their least and greatest values: one pass, and no temporary."""

import math
from typing import Any

import torch
from torch import Tensor

from .tree import tensors_in


def floats_in(data: Any) -> list[Tensor]:
    found = (x._values() if x.is_sparse else x for x in tensors_in(data) if x.is_floating_point())
    return [x for x in found if x.layout == torch.strided and not (x.is_nested or x.is_meta) and x.numel()]


def extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    """A NaN shows in both."""
    return tuple((x.detach() if x.itemsize > 1 else x.detach().float()).aminmax())  # type: ignore[return-value]


def is_finite(data: Any) -> bool:
    return all(math.isfinite(end) for x in floats_in(data) for end in extremes(x))


def is_bad(data: Any) -> bool:
    """Whether it has a NaN or +inf. Masks are made of -inf."""
    return any(not extremes(x)[1] < math.inf for x in floats_in(data))


def has_nan(data: Any) -> bool:
    return any(extremes(x)[1].isnan() for x in floats_in(data))
