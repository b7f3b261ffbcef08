"""Capturing a kernel in a CUDA graph, so that a capture that fails leaves the process as it was."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar
from unittest import mock

import torch

Result = TypeVar("Result")
_WARM_UPS = 2  # Compiling, tuning and cuBLAS's workspace for the stream must all come before the capture.
# In torch 2.11, the allocator of pinned memory keeps a pointer to a graph whose capture broke.
_broken_graphs: list[torch.cuda.CUDAGraph] = []


@functools.cache
def _side_stream(device_index: int) -> torch.cuda.Stream:
    """There is one for all captures, since cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream(device_index)


def _refuse_to_wait(*args: object, **options: object) -> None:
    raise RuntimeError("it waits for the GPU, which a CUDA graph cannot do")


@contextlib.contextmanager
def _waits_raise() -> Iterator[None]:
    """A wait that reached the driver would break the capture. One that raises before that leaves it sound."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # The debug mode warns, as does an empty graph.
        stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("error")
        for owner in (torch.cuda, torch.accelerator, torch.cuda.Event):  # That mode does not see these.
            stack.enter_context(mock.patch.object(owner, "synchronize", _refuse_to_wait))
        yield


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old graph, or one of JAX's arrays, would break the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _recover(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    """After a broken capture, torch 2.11's allocator and its random generator both take it to be still under way."""
    _broken_graphs.append(graph)
    with contextlib.suppress(RuntimeError):  # A later torch has done this itself.
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    sound = torch.cuda.CUDAGraph()  # Only the end of a sound capture releases the generator.
    sound.capture_begin(capture_error_mode="thread_local")
    sound.capture_end()


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, it lets JAX's threads go on using the driver."""
    pool = torch.cuda.graph_pool_handle()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            _recover(graph, pool)
            raise


def capture(step: Callable[[], Result], prepare: Callable[[], None]) -> tuple[Callable[[], None], Result]:
    """Warm `step` up and capture it on a side stream, as torch's manual says to.

    Args:
        step: What to capture. It may run a backward.
        prepare: It fills the inputs before each call, since `step` may overwrite them. It is not captured.

    Returns:
        A function that replays the graph on the current stream, and what `step` returned, which each replay rewrites.
    """
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
            for _ in range(_WARM_UPS):
                prepare()
                step()
            prepare()
            torch.cuda.synchronize()
            with _no_collection(), _waits_raise(), _capturing(graph):
                result = step()
    finally:
        torch.cuda.synchronize()
    return graph.replay, result
