"""Tensors between torch and JAX, through DLPack. They stay on their device."""

import contextlib
from collections.abc import Iterator, Mapping

import jax
import torch
from torch import Tensor


@contextlib.contextmanager
def in_fp64_on(device: str) -> Iterator[None]:
    """The context in which to run a reference, whose own arrays are then made on that device."""
    with jax.enable_x64(True), jax.default_device("cpu") if device == "cpu" else contextlib.nullcontext():
        yield


def _wait_for(x: Tensor) -> None:
    if x.is_cuda:
        torch.cuda.current_stream(x.device).synchronize()


def to_jax(x: Tensor, widen: bool = True, share: bool = False) -> jax.Array:
    """A private copy of x for JAX; floats become fp64 if `widen`. Use it with x64 on.

    The copy is made in torch. JAX reads asynchronously, so it must not share memory that a kernel may write; its own
    widening flushes subnormals; and DLPack refuses gaps, overlaps and `requires_grad`, and drops a lazy negation.
    With `share`, the caller promises that nobody writes to x, and a tensor that needs no change is not copied.
    """
    dtype = torch.float64 if widen and x.is_floating_point() else x.dtype
    as_it_is = share and dtype == x.dtype and x.is_contiguous() and not x.is_neg()
    private = x.detach() if as_it_is else torch.empty(x.shape, dtype=dtype, device=x.device).copy_(x.detach())
    _wait_for(private)
    with jax.enable_x64(True):  # Without it, JAX narrows float64 and int64 in silence.
        array = jax.dlpack.from_dlpack(private)
    if array.dtype.itemsize != private.element_size():
        raise TypeError(f"JAX turned {dtype} into {array.dtype}")
    return array


def to_torch(x: jax.Array, device: torch.device | None = None) -> Tensor:
    """A private copy of x for torch. JAX could reuse shared memory while torch's stream still has reads queued."""
    shared = torch.from_dlpack(x.block_until_ready())
    private = shared.to(device or shared.device, copy=True)
    _wait_for(private)
    return private


@contextlib.contextmanager
def lent(arrays: Mapping[str, jax.Array]) -> Iterator[dict[str, Tensor]]:
    """The arrays' own memory as tensors, for reading within the block. It then waits for torch once, not for each."""
    tensors = {name: torch.from_dlpack(x) for name, x in jax.block_until_ready(arrays).items()}
    try:
        yield tensors
    finally:
        for x in {x.device: x for x in tensors.values()}.values():
            _wait_for(x)
        tensors.clear()
