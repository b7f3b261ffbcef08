"""One KDA call, as the launchers see it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..buffers import Array
from ..launch import card, dot_precision, strided
from ..plan import Plan
from .sequences import Chunks, plan_chunks


class Problem(NamedTuple):
    q: Array  # [B, T, H, K]
    k: Array  # [B, T, H, K]
    v: Array  # [B, T, HV, V]
    g: Array  # [B, T, HV, K]
    beta: Array  # [B, T, HV]; the recurrent kernel also takes [B, T, HV, V]
    A_log: Array | None  # [HV]
    dt_bias: Array | None  # [HV * K]
    initial_state: Array | None  # [N, HV, K, V], or [N, HV, V, K]; a pool has slots in place of N
    cu_seqlens: Array | None  # [N + 1]
    scale: float
    l2norm: bool
    gate: str  # "given", "softplus" or "bounded"
    lower_bound: float
    beta_max: int  # 1 or 2 for a sigmoid; 0 if beta is given as it is
    state_v_first: bool
    output_final_state: bool
    # For serving:
    slots: Array | None = None  # [N], or [N, m] with a slot for each token
    accepted: Array | None = None  # [N]
    has_initial_state: Array | None = None  # bool [N]
    out: Array | None = None  # [B, T, HV, V]
    in_place: bool = False  # the final state overwrites the initial one
    cuda_chunks: bool = False  # whether the CUDA kernels work inside its chunks, which routes.py decides
    long_chunks: bool = False  # whether its chunks keep their length although K is above 128, likewise
    paths: tuple[str, ...] = ()  # the names of paths that it must take

    @staticmethod
    def of(tensors: Sequence[Any], options: Sequence[Any]) -> "Problem":
        fields = (*tensors[:9], *options[:-1], *tensors[9:13], options[-1])
        return Problem(*fields)

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[:9] + self[16:20]

    @property
    def options(self) -> tuple[Any, ...]:
        return self[9:16] + self[20:21]

    @property
    def serving(self) -> bool:
        return self.in_place or self.slots is not None or self.accepted is not None or self.out is not None

    @property
    def plan(self) -> Plan:
        return self.q.plan

    @property
    def sizes(self) -> tuple[int, int, int, int, int, int]:
        """B, T, H, HV, K, V."""
        (B, T, H, K), (HV, V) = self.q.shape, self.v.shape[2:]
        return B, T, H, HV, K, V

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    def averages(self, tokens: int) -> bool:
        """Whether its sequences have at least this many tokens on average."""
        return self.q.shape[0] * self.q.shape[1] >= tokens * max(self.sequences, 1)

    @property
    def long_sequences(self) -> bool:
        """Whether the walk over a sequence takes long enough to be worth more launches."""
        return self.averages(2048)

    def fits_the_card(self, slices: int) -> bool:
        """Whether the card has a multiprocessor for each sequence, head and slice."""
        return self.sequences * self.v.shape[2] * slices <= card(self.q.device).multiprocessors

    @property
    def has_all_activations(self) -> bool:
        """Whether the kernels apply the norm, the gate and beta's sigmoid. The inverse then has no entry above 2."""
        return self.l2norm and self.beta_max > 0 and self.gate != "given"

    @property
    def scaled(self) -> bool:
        """Whether its blocks are those of scaled.py. Only the CUDA kernels know of their units."""
        return self.cuda_chunks and self.q.dtype == torch.float16

    @property
    def operands(self) -> torch.dtype:
        """The dtype of the blocks. Unless `scaled`, fp16 takes tf32, which is as fine and has the state's range."""
        return self.q.dtype if self.scaled or self.q.dtype == torch.bfloat16 else torch.float32

    @property
    def unbounded(self) -> torch.dtype:
        """The dtype of the blocks that have neither a bound nor units."""
        return torch.float32 if self.scaled else self.operands

    @property
    def precision(self) -> str:
        return "tf32" if self.q.dtype == torch.float16 else dot_precision(self.q.dtype)

    @property
    def chunk_size(self) -> int:
        """Shorter chunks keep the tiles of wide keys, and of fp32, within shared memory."""
        longest = 32 if self.operands == torch.float32 else 64
        return longest // 2 if self.q.shape[3] > 128 and not self.long_chunks else longest

    def chunks(self) -> Chunks:
        return plan_chunks(self.q.shape[0], self.q.shape[1], self.chunk_size, self.cu_seqlens)

    @property
    def gate_arguments(self) -> tuple[Any, ...]:
        return strided(self.g), self.A_log, self.dt_bias, self.lower_bound

    def new_state(self, wanted: bool) -> Array:
        """Room for one fp32 state per sequence in the caller's layout; no elements if it is not wanted."""
        N, (_, _, _, HV, K, V) = self.sequences, self.sizes
        shape = (N, HV, V, K) if self.state_v_first else (N, HV, K, V)
        return self.q.new_empty(shape if wanted else (0,), dtype=torch.float32)

    def final_state(self) -> Array:
        """Where the final states go."""
        if self.in_place:
            return self.initial_state
        final = self.new_state(self.output_final_state)
        if self.slots is not None:  # A padding sequence writes none.
            self.plan.clear(final)
        return final

    def state_view(self, state: Array | None) -> tuple[Any, ...] | None:
        """A state in the caller's layout as a kernel's view [N, HV, K, V]."""
        if state is None or state.ndim != 4:
            return None
        return strided(state.mT if self.state_v_first else state)

    def output(self, dtype: torch.dtype) -> Array:
        """Where o goes. It is dense, and starts on a 16-byte boundary."""
        return self.v.new_empty(self.v.shape, dtype=dtype) if self.out is None else self.out

    def scratch(self, chunks: Chunks, width: int, dtype: torch.dtype | None = None) -> Array:
        """Blocks [chunks, HV, C, width]."""
        return self.q.new_empty((chunks.slots, self.v.shape[2], chunks.size, width), dtype=dtype or self.operands)

    def new_gate_sums(self, chunks: Chunks) -> Array:
        """Room for each chunk's share of the gradients of A_log and dt_bias, by channel: [chunks, HV, 2, K]."""
        slots = 0 if self.gate == "given" else chunks.slots
        return self.q.new_empty((slots, self.v.shape[2], 2, self.q.shape[3]), dtype=torch.float32)
