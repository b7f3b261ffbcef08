"""What a worker holds of a GPU's memory. It keeps some during a case, and gives that back before the next.

Each call that takes memory from the driver, or frees it, waits for the other workers' turns on the card.
"""

import gc
from typing import Any

import torch

# JAX's own pool never gives memory back. The driver's pool does, and can be told how much to keep.
ALLOCATOR = {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}
_KEPT_DURING = 2**30  # bytes, of what JAX has freed
_KEPT_AFTER = 2**27  # Collecting takes longer than a small case does.
_USUAL_STACK = 1024  # bytes for each thread


def _driver_and_pool() -> tuple[Any, Any]:
    from cuda.bindings import driver  # type: ignore[import-untyped, import-not-found, unused-ignore]

    return driver, driver.cuDeviceGetMemPool(driver.cuDeviceGet(torch.cuda.current_device())[1])[1]


def limit(gib: float | None) -> None:
    """Set the limits for the next case. torch keeps freed blocks until it meets a limit, by default the whole card."""
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    driver, pool = _driver_and_pool()
    torch.cuda.set_per_process_memory_fraction(1.0 if gib is None else min(1.0, gib * 2**30 / total))
    threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    driver.cuMemPoolSetAttribute(pool, threshold, driver.cuuint64_t(_KEPT_DURING))


def give_back() -> bool:
    """Free what a case has left, also the stack that the driver keeps for every thread after a kernel has spilled.

    Returns whether the process is still fit for use. On a full card even shrinking can fail, and after a failed resize
    a CUDA graph from before may fault.
    """
    driver, pool = _driver_and_pool()
    if torch.cuda.memory_reserved() > _KEPT_AFTER:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.synchronize()
    driver.cuMemPoolTrimTo(pool, _KEPT_AFTER)
    if driver.cuCtxGetLimit(stack := driver.CUlimit.CU_LIMIT_STACK_SIZE)[1] <= _USUAL_STACK:
        return True
    return bool(driver.cuCtxSetLimit(stack, _USUAL_STACK)[0] == driver.CUresult.CUDA_SUCCESS)
