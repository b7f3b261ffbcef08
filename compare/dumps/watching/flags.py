"""Scalars on their way from the GPU. They can be asked for without waiting."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..finiteness import floats_in


def largest(tensors: Sequence[Tensor | None]) -> Tensor:
    """The largest magnitude, or NaN. Parameters and gradients are many, so they share a few launches."""
    return torch.nn.utils.get_total_norm(floats_in(list(tensors)), math.inf)


class Flags:
    def __init__(self, scalars: Sequence[Tensor]) -> None:
        device = next((x.device for x in scalars if x.is_cuda), torch.device("cpu"))
        joined = torch.stack([x.to(device, non_blocking=True) for x in scalars]) if scalars else torch.empty(0)
        self._host = joined.double().to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(device).record_event() if joined.is_cuda else None

    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def values(self) -> np.ndarray:
        """This waits, unless they are ready."""
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()
        return self._host.numpy()
