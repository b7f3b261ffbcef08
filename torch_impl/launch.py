"""What every launcher needs to know about the device and the precision."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch

from . import interpreter
from .buffers import Array
from .lengths import is_multiple

# A launch option for kernels with many small dots in several loops: use mma.sync, which every card from sm_80 on runs.
# With Hopper's wgmma, the ptxas 12.8 in triton 3.6 and 3.7 can leave a shared-memory descriptor unset when two such
# loops share it. On an H200 that gave wrong W, dq, dk and dg, or an illegal access, depending on the head sizes.
MMA_SYNC: dict[str, str] = {} if torch.version.hip else {"arch": "sm80"}


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int
    hopper: bool


@functools.cache
def card(device: torch.device) -> Card:
    """Return the device's size. The interpreter stands in for an H100, so that it picks the same configs."""
    if device.type != "cuda":
        return Card(132, 232_448, True)
    properties: Any = torch.cuda.get_device_properties(device)
    hopper = properties.major == 9 and not torch.version.hip
    return Card(properties.multi_processor_count, properties.shared_memory_per_block_optin, hopper)


def stages_that_fit(device: torch.device, wanted: int, bytes_per_stage: int, other_bytes: int = 0) -> int:
    """Return the pipeline depth, up to `wanted`, that the card's shared memory can hold."""
    return max(1, min(wanted, (card(device).shared_bytes - other_bytes) // bytes_per_stage))


def on_device_of(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return the context in which to launch kernels on `x`. Triton launches on the current device, not the tensor's."""
    if x.is_cuda and not interpreter.is_active():
        return torch.cuda.device(x.device)
    interpreter.require(x.dtype)
    return contextlib.nullcontext()


def dot_precision(dtype: torch.dtype) -> str:
    """Say how to multiply fp32 tiles in a kernel whose working dtype is `dtype`.

    One tf32 product is finer than bf16. Three give fp32 accuracy and still run on tensor cores.
    """
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed or dtype == torch.bfloat16 else "tf32x3"


def tile_for(size: int, largest: int = 1 << 30) -> int:
    """Return the power of two that covers `size`, from 16 (the shortest sum that `tl.dot` takes) to `largest`."""
    return min(largest, max(16, 1 << (size - 1).bit_length()))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def strided(x: Array) -> tuple[Any, ...]:
    """Return a tensor as one kernel argument: its pointer, then its strides. Kernels read it in place."""
    return (x, *x.stride())


def aligned(x: Array) -> bool:
    """Return whether every row of x is dense, and can be copied 16 bytes at a time."""
    *outer, last = x.stride()
    return last == 1 and x.data_ptr() % 16 == 0 and all(is_multiple(s * x.element_size(), 16) for s in outer)
