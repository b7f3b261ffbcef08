"""What a worker holds of a GPU's memory. It keeps some during a case, and gives that back before the next.

Each call that takes memory from the driver, or frees it, waits for the other workers' turns on the card.
"""

import gc
from typing import Any

import torch

_KEPT_DURING = 2**30  # bytes, of what JAX has freed
_KEPT_AFTER = 2**27  # Collecting takes longer than a small case does.
_MOST_STACK = 2048  # bytes for each thread. A process starts with half of that.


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


def give_back() -> None:
    """Free what a case has left."""
    driver, pool = _driver_and_pool()
    if torch.cuda.memory_reserved() > _KEPT_AFTER:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.synchronize()
    driver.cuMemPoolTrimTo(pool, _KEPT_AFTER)


def has_a_large_stack() -> bool:
    """Whether a kernel has spilled so much that the stack, which the driver keeps for every thread, fills the card.

    Only the end of the process frees that safely. If it is shrunk, a CUDA graph from before may fault.
    """
    driver, _ = _driver_and_pool()
    return bool(driver.cuCtxGetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE)[1] > _MOST_STACK)
