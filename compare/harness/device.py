"""The device: choosing it, and getting a process ready for it."""

import os
import sys
from pathlib import Path

import torch

from ..errors import BadInput, CannotJudge


def choose_device(asked: str) -> str:
    """ "cuda" or "cpu". For the CPU this turns Triton's interpreter on, so call it before anything imports triton."""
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
    if device == "cuda":
        import jax

        # Left alone, JAX takes memory on every card of the node. It reads this when it first starts.
        if jax.config.read("jax_cuda_visible_devices") == "all":
            jax.config.update("jax_cuda_visible_devices", str(torch.cuda.current_device()))
        if (platforms := jax.config.values["jax_platforms"]) and "cpu" not in platforms:  # for small cases
            jax.config.update("jax_platforms", f"{platforms},cpu")
        try:
            jax.devices("cuda")
        except RuntimeError as error:
            raise CannotJudge("torch has a GPU but JAX has none. Install jax[cuda13], or use --device cpu.") from error


def is_usable(device: str) -> bool:
    """After an illegal access, every later CUDA call of the process fails."""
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


def worker_environment(device: str) -> dict[str, str]:
    """Settings for a process that does nothing but check cases. The user's own settings win."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kerntwin"
    settings = {
        "KERNTWIN_COMPILED_DIR": str(cache / "references"),
        "JAX_COMPILATION_CACHE_DIR": str(cache / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "OMP_NUM_THREADS": "1",
    }
    # On the host, compiling takes far longer than running. The workers have filled the cores already, and the older
    # emitters take 40% of the time, though a traced loop can take longer with them.
    host = "--xla_cpu_parallel_codegen_split_count=1 --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=1"
    if device == "cpu":
        passes = "simplify-while-loops,while-loop-invariant-code-motion,cpu-parallel-task-assigner"
        hasty = f"--xla_backend_optimization_level=0 --xla_disable_hlo_passes={passes}"
        settings |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": f"{hasty} {host}"}
    else:  # JAX's own pool never gives memory back, and other workers need it.
        settings |= {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "XLA_FLAGS": f"--xla_gpu_autotune_level=0 {host}"}
        settings["TRITON_CACHE_MANAGER"] = f"{__package__}.patches.compiling:OneAtATime"
    return {name: value for name, value in settings.items() if name not in os.environ}
