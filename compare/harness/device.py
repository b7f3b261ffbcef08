"""The device: choosing it, and getting a process ready for it."""

import os
import sys

import torch

from ..errors import BadInput, CannotJudge

# JAX's own pool never gives memory back. The driver's does when torch needs it, and can be told how much to keep.
ALLOCATOR = {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}


def choose_device(asked: str) -> str:
    """Returns "cuda" or "cpu". The CPU needs Triton's interpreter, so call this before anything imports triton."""
    if asked not in ("auto", "cuda", "cpu"):
        raise BadInput(f"device: expected auto, cuda or cpu, got {asked!r}")
    interpreting = os.environ.get("TRITON_INTERPRET") == "1"
    if asked == "cuda" and not torch.cuda.is_available():
        raise CannotJudge(
            "no GPU: torch sees no CUDA device. Use --device cpu to run the kernels in Triton's interpreter."
        )
    if asked == "cuda" and interpreting:
        raise CannotJudge(
            "TRITON_INTERPRET=1 is set, so no kernel would run on the GPU. Unset it, or use --device cpu."
        )
    if asked != "cpu" and not interpreting and torch.cuda.is_available():
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch and JAX share the card.
        return "cuda"
    if "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
    return "cpu"


def require_backends(device: str) -> None:
    """Start JAX on torch's GPU, if the device is one. Raises CannotJudge if JAX cannot use it."""
    if device == "cuda":
        import jax

        for name, value in ALLOCATOR.items():
            os.environ.setdefault(name, value)
        # Left alone, JAX takes memory on every card of the node. It reads all this when it first starts.
        if jax.config.read("jax_cuda_visible_devices") == "all":
            jax.config.update("jax_cuda_visible_devices", str(torch.cuda.current_device()))
        if (platforms := jax.config.values["jax_platforms"]) and "cpu" not in platforms:  # for small cases
            jax.config.update("jax_platforms", f"{platforms},cpu")
        try:
            jax.devices("cuda")
        except RuntimeError as error:
            raise CannotJudge("torch has a GPU but JAX has none. Install jax[cuda13], or use --device cpu.") from error


def is_usable(device: str) -> bool:
    """Whether this process can still use the device. After an illegal access, every later CUDA call fails."""
    try:
        if device == "cuda":
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def require_dtype(device: str, dtype: torch.dtype) -> str | None:
    """Correct the interpreter, for anyone's kernel. Returns the reason if it cannot be trusted with this dtype."""
    from torch_impl import interpreter

    if device == "cpu" and interpreter.is_active():
        try:
            interpreter.require(dtype, tf32=dtype == torch.float32)
        except RuntimeError as error:
            return str(error)
    return None
