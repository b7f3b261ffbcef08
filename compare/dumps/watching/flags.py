"""Scalars on their way from the GPU. They can be asked for without waiting."""

import collections
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor


def largest(tensors: Sequence[Tensor | None]) -> Tensor:
    """The largest magnitude, or NaN. Parameters and gradients are many, so they share a few launches."""
    ends = []
    for alike in by_kind(x._values() if x.is_sparse else x for x in tensors if x is not None):
        if alike[0].is_floating_point() and (filled := [x for x in alike if x.numel()]):
            with torch.no_grad():
                ends.append(torch.stack(torch._foreach_norm(filled, math.inf)).max())
    return ends[0] if len(ends) == 1 else _joined(ends).max() if ends else torch.zeros(())


def by_kind(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """In lists that one foreach kernel can take."""
    kinds = collections.defaultdict(list)
    for x in tensors:
        kinds[x.get_device(), x.dtype].append(x)
    return list(kinds.values())


def _joined(scalars: Sequence[Tensor]) -> Tensor:
    device = next((x.device for x in scalars if x.is_cuda), torch.device("cpu"))
    return torch.stack([x.to(device, non_blocking=True) for x in scalars]) if scalars else torch.empty(0)


class Flags:
    def __init__(self, scalars: Sequence[Tensor]) -> None:
        joined = _joined(scalars)
        self._host = joined.double().to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(joined.device).record_event() if joined.is_cuda else None

    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def wait(self) -> None:
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()

    def values(self) -> np.ndarray:
        self.wait()
        return self._host.numpy()
