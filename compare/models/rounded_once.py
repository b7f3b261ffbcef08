"""A quick pass for a result that is its truth, rounded once. Most of a model's are, and they need no noisy run."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..budget.verdict import WHOLE_LIMIT, Verdict, ulp

_FEWEST = 64  # elements
_MOST_USED = 0.75  # of the budget of one rounding
_OF_FP32_SUMS = 2.0**-15  # A sum in fp32 may err by so much of the results' typical size before it is rounded.
_NEIGHBOURS = 64  # If so many in a row are larger than the rest, it is their size that counts.
_AT_ONCE = 2**24  # elements. A vocabulary's weights take gigabytes in fp64.


def _size_nearby(x: Tensor) -> Tensor:
    """Return the root mean square around each element of a vector."""
    runs = F.pad(x, (0, -len(x) % _NEIGHBOURS)).view(-1, _NEIGHBOURS)
    return runs.square().mean(1).sqrt().repeat_interleave(_NEIGHBOURS)[: len(x)]


def pass_if_rounded_once(got: Tensor, truth: Tensor) -> Verdict | None:
    """Return a pass if `got` is the truth, or that rounded to 16 bits. Any budget would pass it."""
    blocks = list(zip(got.to(truth.device).flatten().split(_AT_ONCE), truth.flatten().split(_AT_ONCE), strict=True))
    if all(torch.equal(x.double(), exact) for x, exact in blocks):
        return Verdict("pass", {"relative_error": 0.0, "max_error": 0.0, "budget_used": 0.0})
    if got.element_size() != 2 or truth.numel() < _FEWEST:
        return None
    norm, figures = float(truth.norm()), []
    for x, exact in blocks:
        error, steps = (x.double() - exact).abs_(), ulp(exact, got.dtype)
        typical = _size_nearby(exact).clamp_(min=norm / math.sqrt(truth.numel()))
        beyond = (error - steps / 2 - _OF_FP32_SUMS * typical).max()
        figures.append(torch.stack([error.norm(), steps.norm(), error.max(), beyond]))
    errors, ulps, largest, excess = torch.stack(figures).cpu().unbind(1)
    spread = float(ulps.norm()) / math.sqrt(12)
    used = float(errors.norm()) / (WHOLE_LIMIT * spread)
    if not (used < _MOST_USED and excess.max() <= 0):
        return None
    relative = {"relative_error": float(errors.norm()) / norm, "relative_spread": spread / norm}
    return Verdict("pass", relative | {"max_error": float(largest.max()), "budget_used": used})
