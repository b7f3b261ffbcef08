"""The arguments of `moe_lora`, as tensors or as the buffers of a plan."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..buffers import Array
from .factors import readable

PROJECTIONS = ("gate", "up", "down")


class Rows(NamedTuple):
    """A GEMM's input. A place's row is values[way, sources[place]] * scales[place], without what is None."""

    values: Array  # [ways, rows, D]
    sources: Array | None = None
    scales: Array | None = None


class PerPair(NamedTuple):
    """A row for each token and slot. In fp16, each run of `grain` columns is to be multiplied by its scale."""

    values: Array  # [P, N]
    scales: Array | None  # [P, runs]
    grain: int


class Projection(NamedTuple):
    """x -> x W^T + scaling (x A^T) B^T, for each expert. A and B are None if it has no adapter."""

    W: Array  # [E, N, D]
    A: Array | None = None  # [E, r, D]
    B: Array | None = None  # [E, N, r]
    scaling: float = 0.0

    @property
    def rank(self) -> int:
        return 0 if self.A is None else self.A.shape[1]

    def transposed(self) -> "Projection":
        """Return the projection that takes the gradient of this one's output to that of its input."""
        if self.A is None or self.B is None:
            return self._replace(W=self.W.mT)
        return Projection(self.W.mT, self.B.mT, self.A.mT, self.scaling)

    def columns(self, part: slice) -> "Projection":
        """Return the projection that gives this part of the output."""
        return self._replace(W=self.W[:, part], B=None if self.B is None else self.B[:, part])


class Operands(NamedTuple):
    input_data: Array
    expert_ids: Array
    weights: Array
    gate_proj: Array
    up_proj: Array
    down_proj: Array
    gate_lora_a: Array | None
    gate_lora_b: Array | None
    up_lora_a: Array | None
    up_lora_b: Array | None
    down_lora_a: Array | None
    down_lora_b: Array | None

    @property
    def inner_dtype(self) -> torch.dtype:
        """The dtype of what passes between kernels. fp16 would overflow where the results fit, so it becomes fp32."""
        return torch.bfloat16 if self.input_data.dtype == torch.bfloat16 else torch.float32

    def factors(self, name: str) -> tuple[Array | None, Array | None]:
        return getattr(self, f"{name}_lora_a"), getattr(self, f"{name}_lora_b")

    def projections(self, alphas: Sequence[float]) -> list[Projection]:
        """Return gate, up and down."""
        found = []
        for name, alpha in zip(PROJECTIONS, alphas, strict=True):
            A, B = (None if x is None else self._readable(x) for x in self.factors(name))
            found.append(Projection(getattr(self, f"{name}_proj"), A, B, 0.0 if A is None else alpha / A.shape[1]))
        return found

    def _readable(self, factor: Array) -> Array:
        return readable(factor, torch.bfloat16 if self.inner_dtype == torch.bfloat16 else factor.dtype)
