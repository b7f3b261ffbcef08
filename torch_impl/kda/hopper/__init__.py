"""CUDA kernels that each fuse several of the Triton ones, for the heads of real models on Hopper."""

from .launch import fitted, forward, grad_keys, prepare, takes_forward, takes_grad_keys, takes_prepare

__all__ = ["fitted", "forward", "grad_keys", "prepare", "takes_forward", "takes_grad_keys", "takes_prepare"]
