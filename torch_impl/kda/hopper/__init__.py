"""CUDA kernels that each fuse several of the Triton ones, for the heads of real models on Hopper."""

from .clusters import CLUSTERS, Cluster, all_run_at_once
from .launch import forward, grad_keys, prepare, relay
from .refusals import chunks_refusal, forward_refusal

__all__ = [
    "CLUSTERS", "Cluster", "all_run_at_once", "chunks_refusal", "forward", "forward_refusal", "grad_keys", "prepare",
    "relay",
]  # fmt: skip
