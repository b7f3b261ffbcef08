"""The environment variables of a process that does nothing but check cases."""

import functools
import os
import subprocess
import sys
from importlib import metadata

from ..budget import cache_files, source_stamp
from .device import ALLOCATOR

# On the host, compiling takes far longer than running. The workers have filled the cores already, and the older
# emitters take 40% of the time, though a traced loop can take longer with them.
_HOST_FLAGS = (
    "--xla_cpu_parallel_codegen_split_count=1 --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=1"
)
_SLOW_PASSES = "simplify-while-loops,while-loop-invariant-code-motion,cpu-parallel-task-assigner"
_XLA_FLAGS = {
    "cpu": f"--xla_backend_optimization_level=0 --xla_disable_hlo_passes={_SLOW_PASSES} {_HOST_FLAGS}",
    "cuda": f"--xla_gpu_autotune_level=0 {_HOST_FLAGS}",
}
_TRIED_JAXLIBS = ("0.10.2", "0.11.2", "0.12.2")  # These are known to take the flags.
_PROBE_SECONDS = 120


@functools.cache
def _xla_takes(flags: str) -> bool:
    """XLA aborts its process at a flag that it does not know, so another version is asked in a process of its own."""
    if metadata.version("jaxlib") in _TRIED_JAXLIBS:
        return True
    command = [sys.executable, "-c", "import jax; jax.jit(lambda x: x + 1)(1).block_until_ready()"]
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    try:
        return subprocess.run(command, env=environment, capture_output=True, timeout=_PROBE_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def worker_environment(device: str) -> dict[str, str]:
    """The variables to add for a worker on this device. The user's own settings win.

    Call it before the worker imports anything, since it stamps the source that the disk cache is keyed on.
    """
    settings = {"TF_CPP_MIN_LOG_LEVEL": "3", "OMP_NUM_THREADS": "1"}
    if _xla_takes(_XLA_FLAGS[device]):  # They only save time.
        settings["XLA_FLAGS"] = _XLA_FLAGS[device]
    if device == "cpu":
        settings["JAX_PLATFORMS"] = "cpu"
    else:
        settings |= ALLOCATOR
        settings["TRITON_CACHE_MANAGER"] = f"{__package__}.patches.compiling:OneAtATime"

    if cache_files.is_switched_on():
        settings[cache_files.FOLDER] = str(cache_files.references_folder())
        settings["JAX_COMPILATION_CACHE_DIR"] = str(cache_files.jax_folder())
        settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        source = source_stamp.read_source()
        overriding = {source_stamp.STAMP: source.stamp if source else ""}
    else:
        overriding = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    return {name: value for name, value in settings.items() if name not in os.environ} | overriding
