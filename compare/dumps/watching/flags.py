"""Flags: scalars that show whether tensors are finite. They travel from the GPU while it goes on working."""

import collections
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..tensors import local_part


class Flags:
    """Some scalars on their way to the host. Only `wait` and `values` wait for the GPU."""

    def __init__(self, scalars: Sequence[Tensor]) -> None:
        stacked = _stacked(scalars)
        self._host = stacked.double().to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(stacked.device).record_event() if stacked.is_cuda else None

    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def wait(self) -> None:
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()

    def values(self) -> np.ndarray:
        self.wait()
        return self._host.numpy()


@torch.no_grad()
def largest_magnitude(tensors: Sequence[Tensor | None]) -> Tensor:
    """Give the largest magnitude in any tensor, or NaN. Parameters and gradients are many, so they share launches."""
    magnitudes = []
    for alike in foreach_groups(x._values() if x.is_sparse else local_part(x) for x in tensors if x is not None):
        filled = [x for x in alike if x.numel()]
        if filled and filled[0].is_floating_point() and not filled[0].is_meta:
            magnitudes.append(torch.stack(torch._foreach_norm(filled, math.inf)).max())
    if len(magnitudes) == 1:
        return magnitudes[0]
    return _stacked(magnitudes).max() if magnitudes else torch.zeros(())


def foreach_groups(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Sort tensors into lists that one foreach kernel can take."""
    groups = collections.defaultdict(list)
    for x in tensors:
        groups[x.get_device(), x.dtype].append(x)
    return list(groups.values())


def _stacked(scalars: Sequence[Tensor]) -> Tensor:
    device = next((x.device for x in scalars if x.is_cuda), torch.device("cpu"))
    return torch.stack([x.to(device, non_blocking=True) for x in scalars]) if scalars else torch.empty(0)
