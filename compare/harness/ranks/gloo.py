"""gloo for ranks that share one card."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor

BACKEND = "cpu:gloo,cuda:gloo"  # Given plain "gloo" on a machine with a GPU, DeviceMesh may bring in NCCL.


def _gathered(own: Tensor, ranks: int, group: dist.ProcessGroup | str) -> Tensor:
    everyones = own.new_empty((ranks, *own.shape))
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    dist.all_gather(list(everyones), own.contiguous(), group)
    return everyones.flatten(0, 1)


@functools.cache
def mend_gathering(device: str) -> torch.library.Library:
    """DTensor gathers with a call that crashes gloo on CUDA tensors (PyTorch issue 152645). Make it use another.

    A correct kernel that calls `full_tensor` would otherwise be blamed for a dead rank.
    """
    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor", _gathered, device.upper())
    return library
