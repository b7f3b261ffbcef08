"""The truth: fp64 references, written from the maths. They need JAX only.

Each function computes in fp64 whatever the caller's x64 setting. Its results are fp64 arrays; JAX narrows those in
further arithmetic unless x64 is on.
"""

from .kda import kda_recurrent
from .kda_chunkwise import kda_chunkwise, kda_stages
from .kda_pool import kda_in_pool
from .marks import EXACT, Marks
from .moe_lora import moe_lora, moe_lora_stages
from .psgd_quad import PSGDDraws, PSGDOptions, PSGDState, psgd_quad_init, psgd_quad_step
from .solve import solve_tril

__all__ = [
    "EXACT",
    "Marks",
    "PSGDDraws",
    "PSGDOptions",
    "PSGDState",
    "kda_chunkwise",
    "kda_in_pool",
    "kda_recurrent",
    "kda_stages",
    "moe_lora",
    "moe_lora_stages",
    "psgd_quad_init",
    "psgd_quad_step",
    "solve_tril",
]
