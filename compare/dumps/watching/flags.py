"""Flags: scalars that show whether tensors are finite. They travel from the GPU while it goes on working."""

import collections
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..finiteness import extremes
from ..tensors import local_part


class Flags:
    """Some scalars on their way to the host. Only `wait` and `values` wait for the GPU."""

    def __init__(self, scalars: Sequence[Tensor] | Tensor) -> None:
        vector = scalars if isinstance(scalars, Tensor) else stacked(scalars)
        self._host = vector.double().to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(vector.device).record_event() if vector.is_cuda else None

    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def wait(self) -> None:
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()

    def values(self) -> np.ndarray:
        self.wait()
        return self._host.numpy()


def finiteness_flags(x: Tensor) -> tuple[Tensor, Tensor]:
    """Give the least and the greatest value, or any two finite numbers if x is finite.

    A CPU sums four times as fast as it finds the extremes, and reading the sum there costs no wait.
    """
    if x.is_cpu and x.itemsize > 1:
        total = x.detach().sum()
        if math.isfinite(total):
            return total, total
    return extremes(x)


@torch.no_grad()
def largest_magnitude(groups: Sequence[list[Tensor]]) -> Tensor:
    """Give the largest magnitude in any tensor, or NaN. Parameters and gradients are many, so they share launches."""
    magnitudes = [_largest_magnitude_of(alike) for alike in groups]
    if len(magnitudes) == 1:
        return magnitudes[0]
    return stacked(magnitudes).max() if magnitudes else torch.zeros(())


def _largest_magnitude_of(alike: list[Tensor]) -> Tensor:
    if alike[0].is_cpu:  # There a norm of this order is not vectorised.
        return torch.stack([end for x in alike for end in extremes(x)]).abs().max()
    return torch.stack(torch._foreach_norm(alike, math.inf)).max()


@torch.no_grad()
def squared_norm(groups: Sequence[list[Tensor]]) -> Tensor:
    """Give the sum of the squares in all tensors. It may overflow, so it cannot show whether they are finite."""
    sums = [torch.stack(torch._foreach_norm(x, 2, _wide(x[0].dtype))).double().square().sum() for x in groups]
    return stacked(sums).sum()


def norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x.detach() if x.itemsize > 1 else x.detach().float(), dtype=_wide(x.dtype))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def readable_groups(tensors: Sequence[Tensor | None]) -> list[list[Tensor]]:
    """Give the floats that this process holds of these tensors, in the groups that the functions above take."""
    values = (x._values() if x.is_sparse else local_part(x) for x in tensors if x is not None)
    groups = foreach_groups(x for x in values if x.numel())
    return [alike for alike in groups if alike[0].is_floating_point() and not alike[0].is_meta]


def foreach_groups(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Sort tensors into lists that one foreach kernel can take."""
    groups = collections.defaultdict(list)
    for x in tensors:
        groups[x.get_device(), x.dtype].append(x)
    return list(groups.values())


def stacked(scalars: Sequence[Tensor]) -> Tensor:
    device = next((x.device for x in scalars if x.is_cuda), torch.device("cpu"))
    return torch.stack([x.to(device, non_blocking=True) for x in scalars]) if scalars else torch.empty(0)
