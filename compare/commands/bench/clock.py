"""Times, peak memory, and the card's own ceilings."""

import functools
import math
import statistics
import time
from collections.abc import Callable

import torch

from ...harness.conditions import allowing_tf32

Call = Callable[[], object]
_WARM_UP, _REPEATS, _HOST_REPEATS = 3, 25, 7
_FILLER_BYTES = 2**30
_FASTEST_CLEAR = 5e9  # bytes in a ms; an H200 stays below it


def host_ms(call: Call) -> float:
    """Return the median time that the host needs to queue the call's launches."""
    times = []
    for _ in range(_WARM_UP + _HOST_REPEATS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[_WARM_UP:])


def device_ms(call: Call) -> float:
    """Return the median time between two events around the call.

    Before each call the GPU clears a large buffer, for twice as long as the host needs to queue the call's launches.
    That empties L2, and nobody's Python is timed.
    """
    filler = torch.empty(_FILLER_BYTES, dtype=torch.uint8, device="cuda")
    clears = max(4, math.ceil(2 * host_ms(call) * _FASTEST_CLEAR / _FILLER_BYTES))
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPEATS)]
    for start, end in events:
        for _ in range(clears):
            filler.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in events))


def wall_ms_once(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def wall_ms(call: Call) -> float:
    """Return the median time from an idle GPU to an idle GPU, launches included."""
    return statistics.median([wall_ms_once(call) for _ in range(_WARM_UP + _REPEATS)][_WARM_UP:])


def peak_mib(call: Call) -> float:
    """Return the most that a call holds at once beyond what was there before it, results included."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


@functools.cache
def bytes_per_ms() -> float:
    """Measure the rate of a large copy, counting what is read and what is written."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_ms(lambda: target.copy_(source))


@functools.cache
def _matmul_rate(dtype: torch.dtype, tf32: bool) -> float:
    a, b = torch.randn(2, 8192, 8192, dtype=dtype, device="cuda")
    with allowing_tf32(tf32):
        return 2 * 8192**3 / device_ms(lambda: a @ b)


def flops_per_ms(dtype: torch.dtype, tf32: bool) -> float:
    """Measure the rate of a large matmul. Three products in tf32 are as accurate as one in fp32, and may be faster."""
    if dtype is torch.float32 and not tf32:
        return max(_matmul_rate(dtype, tf32=False), _matmul_rate(dtype, tf32=True) / 3)
    return _matmul_rate(dtype, tf32=tf32)
