"""One KDA call, after its arguments have been checked, as the launchers see it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..launch import strided, tile_for
from .sequences import Chunks, token_output


class Problem(NamedTuple):
    q: Tensor  # [B, T, H, K]
    k: Tensor  # [B, T, H, K]
    v: Tensor  # [B, T, HV, V]
    g: Tensor  # [B, T, HV, K]
    beta: Tensor  # [B, T, HV]
    A_log: Tensor | None  # [HV]
    dt_bias: Tensor | None  # [HV * K]
    initial_state: Tensor | None  # [N, HV, K, V], or [N, HV, V, K]
    cu_seqlens: Tensor | None  # [N + 1]
    scale: float
    l2norm: bool
    gate: str  # "given", "softplus" or "bounded"
    lower_bound: float
    beta_max: int  # 1 or 2 for a sigmoid; 0 if beta is given as it is
    state_v_first: bool
    output_final_state: bool

    @property
    def sizes(self) -> tuple[int, int, int, int, int, int]:
        """B, T, H, HV, K, V."""
        (B, T, H, K), (HV, V) = self.q.shape, self.v.shape[2:]
        return B, T, H, HV, K, V

    @property
    def chunk_size(self) -> int:
        """Shorter chunks keep the tiles of wide keys, and of fp32, within shared memory."""
        longest = 32 if self.q.dtype == torch.float32 else 64
        return min(longest, 16384 // (tile_for(self.q.shape[3]) * self.q.element_size()))

    @property
    def gate_arguments(self) -> tuple[Any, ...]:
        dense = (None if x is None else x.contiguous() for x in (self.A_log, self.dt_bias))
        return (strided(self.g), *dense, self.lower_bound)

    def new_state(self, wanted: bool) -> Tensor:
        """Room for one fp32 state per sequence in the caller's layout; no elements if it is not wanted."""
        B, _, _, HV, K, V = self.sizes
        N = B if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1
        shape = (N, HV, V, K) if self.state_v_first else (N, HV, K, V)
        return self.q.new_empty(shape if wanted else (0,), dtype=torch.float32)

    def state_view(self, state: Tensor | None) -> tuple[Any, ...] | None:
        """A state in the caller's layout as a kernel's view [N, HV, K, V]."""
        if state is None or state.ndim != 4:
            return None
        return strided(state.mT if self.state_v_first else state)

    def new_like(self, x: Tensor) -> Tensor:
        """Room for a dense per-token result with the shape and dtype of x."""
        return token_output(tuple(x.shape), x.dtype, x.device, self.cu_seqlens is not None)

    def scratch(self, chunks: Chunks, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """Blocks [chunks, HV, C, width]."""
        return self.q.new_empty((chunks.slots, self.v.shape[2], chunks.size, width), dtype=dtype)

    def new_gate_sums(self, chunks: Chunks) -> Tensor:
        """Room for each chunk's share of the gradients of A_log and dt_bias, by channel: [chunks, HV, 2, K]."""
        slots = 0 if self.gate == "given" else chunks.slots
        return self.q.new_empty((slots, self.v.shape[2], 2, self.q.shape[3]), dtype=torch.float32)
