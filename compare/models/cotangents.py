"""Where a model's backward starts."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..declare.draw import Draw
from ..errors import BadInput
from .calls import RETURNED
from .masks import spread_over


@dataclass(frozen=True)
class Cotangents:
    tokens: Tensor | None  # [batch, tokens], True for those that are no padding
    seed: int

    def for_results(self, results: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return what to pull back: 1 from a loss, or else random numbers from every result."""
        if not results:
            raise BadInput("backward=True: no result of the model requires a gradient. Unfreeze a weight or an input.")
        if losses := [path for path, x in results.items() if x.ndim == 0]:
            loss = next((path for path in losses if path == f"{RETURNED}.loss"), losses[0])
            return {loss: torch.ones_like(results[loss])}
        drawn = {}
        for path, x in results.items():
            drawn[path] = Draw(self.seed, path, torch.float32, "cpu").normal(*x.shape)
            if (read := spread_over(self.tokens, x.shape)) is not None:
                drawn[path] *= read
        return {path: x.to(results[path]) for path, x in drawn.items()}
