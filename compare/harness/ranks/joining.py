"""What a rank does before a case's own orders: it joins its team, and loads the kernel."""

import datetime
import math
import os
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from ...declare import BaseOp, Kernel
from ..device import require_dtype
from . import gloo
from .process import RankState


def backend_for(device: str, cards: int, ranks_here: int) -> str:
    """NCCL needs a card for each rank."""
    return "nccl" if device == "cuda" and cards >= ranks_here else "gloo"


def file_store(path: str) -> dist.Store:
    return dist.FileStore(path, -1)


def join(
    state: RankState,
    rank: int,
    shape: Sequence[int],
    device: str,
    connect: Callable[[], dist.Store],
    hosted: bool,
    patience_seconds: float,
) -> str:
    """Start this rank's process group and mesh. Returns the backend on which all ranks have agreed."""
    ranks = math.prod(shape)
    if not hosted:
        os.environ |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(ranks)}
    torch.set_num_threads(1)
    store = connect()
    store.set(f"backend {rank}", backend_for(device, torch.cuda.device_count(), int(os.environ["LOCAL_WORLD_SIZE"])))
    backend = "nccl" if all(store.get(f"backend {other}") == b"nccl" for other in range(ranks)) else "gloo"
    own_device, full_name = device, backend
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.init()  # Otherwise DeviceMesh would choose a card itself.
        own_device = f"cuda:{torch.cuda.current_device()}"
        if backend == "gloo":
            full_name = gloo.BACKEND
            gloo.mend_gathering(device)
    patience = datetime.timedelta(seconds=patience_seconds)
    dist.init_process_group(full_name, store=store, rank=rank, world_size=ranks, timeout=patience)
    require_dtype(device, torch.float32)
    state.update(device=own_device, mesh=dist.init_device_mesh(device, tuple(shape)))
    return backend


def sharded_kernel(find: Callable[[], BaseOp], case_name: str) -> Kernel:
    op = find()
    case = op.case(case_name)
    assert case is not None and case.sharding is not None
    return case.sharding.adapt(op.kernel)


def begin_case(state: RankState, load: Callable[[], Kernel]) -> None:
    """Forget all that the last case left, and load this one's kernel."""
    lasting = {name: state[name] for name in ("device", "mesh")}
    state.clear()
    state.update(lasting, kernel=load())
