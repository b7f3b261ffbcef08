"""CUDA kernels that each fuse several of the Triton ones, for the heads of real models on Hopper."""

from .launch import grad_keys, prepare, suits

__all__ = ["grad_keys", "prepare", "suits"]
