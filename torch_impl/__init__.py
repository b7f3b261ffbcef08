"""Production Triton kernels. They need torch and triton only."""

from .kda import build_cp_context, chunk_kda, chunk_kda_stages, fused_recurrent_kda, solve_tril
from .moe_lora import moe_lora, moe_lora_stages, shard_moe_lora
from .patching import patch
from .psgd_quad import PSGDQuad

__all__ = [
    "PSGDQuad",
    "build_cp_context",
    "chunk_kda",
    "chunk_kda_stages",
    "fused_recurrent_kda",
    "moe_lora",
    "moe_lora_stages",
    "patch",
    "shard_moe_lora",
    "solve_tril",
]
