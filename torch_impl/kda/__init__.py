"""Kimi Delta Attention: the chunkwise form for training, the recurrence for decoding, and the triangular solve."""

from .api import chunk_kda, fused_recurrent_kda
from .context import build_cp_context
from .solve import solve_tril
from .stages import chunk_kda_stages

__all__ = ["build_cp_context", "chunk_kda", "chunk_kda_stages", "fused_recurrent_kda", "solve_tril"]
